"""What `silotune check` found, as lines of text."""

from collections.abc import Iterator

from silotune.data.advice import toml_value
from silotune.data.cells import listed, shown
from silotune.schema.findings import FileCheck
from silotune.schema.tasks import traits_of

_LABELS_SHOWN = 20


def lines(check: FileCheck, title: str = "") -> Iterator[str]:
    yield f"{title}{check.file}"
    for heading, texts in _sections(check):
        yield from (f"  {'' if at else heading:<11} {text}" for at, text in enumerate(texts))
    yield from (f"  Warning: {warning}" for warning in check.warnings)
    if check.test:
        yield from lines(check.test, "Held out: ")


def _sections(check: FileCheck) -> Iterator[tuple[str, list[str]]]:
    yield "Read", [f"{check.rows:,} rows, with the columns {listed(check.columns, 30)}", *check.reading]
    if joined := check.joined:
        yield (
            "Joined",
            [
                f"{joined.matched:,} rows have a match in {joined.file}, and {joined.unmatched:,} have none",
                f"of its {joined.rows:,} rows, {joined.unused:,} match nothing; {joined.repeated_keys:,} keys repeat",
            ],
        )
    yield "SHA-256", [check.sha256]
    settings = [
        f"{key} = {toml_value(value)}{' (guessed)' if key in check.guessed else ''}"
        for key, value in check.settings.items()
    ]
    yield "Settings", [f'task = "{check.task}"', *settings] if check.task else []
    skipped = sum(kind.count for kind in check.skipped)
    yield "Records", [f"{check.records:,} usable, {check.filtered:,} left out by rules, {skipped:,} skipped"]
    for kind in check.skipped:
        more = [f"and {kind.count - len(kind.first):,} more"] if kind.count > len(kind.first) else []
        yield "Skipped", [*kind.first, *more, kind.fix]
    if not (check.characters and check.cut):
        return
    counts = list(check.labels.items())

    def share(count: int) -> str:
        return "" if traits_of(check.task or "").per_token else f" ({count / check.records:.1%})"

    rest = [f"and {len(counts) - _LABELS_SHOWN:,} more"] if len(counts) > _LABELS_SHOWN else []
    yield "Labels", [f"{shown(name)}: {n:,}" + share(n) for name, n in counts[:_LABELS_SHOWN]] + rest
    length, cut = check.characters, check.cut
    yield "Lengths", [f"characters: median {length.median:,}, 95% up to {length.p95:,}, longest {length.most:,}"]
    counted = f"counted by the tokenizer of {cut.tokenizer}" if cut.tokenizer else "estimated at four characters each"
    sample = f", in a sample of {cut.measured:,}" if cut.measured < check.records else ""
    shares = f"{cut.share_of_records:.1%} of the records, and {cut.share_of_tokens:.1%} of the tokens"
    whole = f"nothing: longer texts are read in windows of {cut.max_length:,} tokens"
    yield "Cut", [whole if cut.windows else f"at {cut.max_length:,} tokens: {shares}", f"Tokens are {counted}{sample}."]
    conflicts = f", {check.conflicting:,} of them with another label" if check.conflicting else ""
    yield "Duplicates", [f"{check.duplicates:,} records repeat an earlier text{conflicts}"]
    if units := check.units:
        above = [f"{units.above_cap:,} have more rows than `privacy.max_rows_per_unit`"] if units.above_cap else []
        each = f"rows of each: median {units.rows.median:,}, most {units.rows.most:,}"
        yield "Units", [f"{units.count:,} by {shown(units.column)}; {each}", *above]
    else:
        yield "Units", ["each row is its own"]
    if check.test:
        units_too = "" if check.units_in_both is None else f"{check.units_in_both:,} units and "
        yield "In both", [f"{units_too}{check.texts_in_both:,} texts are also in the held-out file"]
