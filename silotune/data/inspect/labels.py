"""The labels that some files hold, and which of them a proposed job may list."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from silotune.data.cells import UnusableRowError, fold, listed, shown, text_of
from silotune.data.inspect.guess import Guess
from silotune.data.inspect.identifying import RARE, may_be_published
from silotune.data.inspect.profile import Profile, likely_unit, safe_cell, safe_text
from silotune.data.readers.table import Table
from silotune.data.records import to_records
from silotune.data.rules import rules_of
from silotune.data.words import yes_or_no
from silotune.errors import InputError
from silotune.io.decoding import is_valid
from silotune.schema.columns import Columns
from silotune.schema.tasks import traits_of

_MOST_WITHHELD = 0.2


@dataclass(frozen=True)
class SiteLabels:
    source: str
    guess: Guess
    holders: Counter[str]
    """For each label, the patients who have it."""
    ids: set[str]
    """Those of the labels, folded, that the file also holds as an id or a name."""

    @staticmethod
    def of(table: Table, found: Sequence[Profile], guessed: Guess) -> "SiteLabels":
        unit = guessed.columns.unit or likely_unit(table, found)
        labels = list(_labels(table, guessed))
        pairs = {(label, safe_text(safe_cell(table.rows[at], unit)) if unit else at) for at, label in labels}
        spellings = merge_spellings(Counter(label for _, label in labels))
        holders = merge_spellings(Counter(label for label, _ in pairs), spellings)
        own, folded = (guessed.columns.label, guessed.columns.codes), set(map(fold, holders))
        personal = [each.name for each in found if each.is_personal and (each.is_patient or each.name not in own)]
        cells = (fold(safe_text(safe_cell(row, name))) for name in personal for row in table.rows if folded)
        return SiteLabels(table.source, guessed, holders, folded.intersection(cells))


def label_counts(table: Table, guessed: Guess) -> Counter[str]:
    """The labels that the cells name, after the rules, each in its commonest spelling."""
    return merge_spellings(Counter(label for _, label in _labels(table, guessed)))


def merge_spellings(spellings: Counter[str], preferred: Counter[str] | None = None) -> Counter[str]:
    usual = {fold(value): value for value in preferred or ()}
    counts: Counter[str] = Counter()
    for value, count in spellings.most_common():
        if value and is_valid(value):
            counts[usual.setdefault(fold(value), fold(value) if _is_whole(value) else value)] += count
    return counts


def in_order(labels: Counter[str]) -> list[str]:
    """Of two labels, the second is the positive one."""
    if sorted(yes_or_no(label) or "" for label in labels) == ["no", "yes"]:
        return sorted(labels, key=lambda label: yes_or_no(label) == "yes")
    return sorted(labels, key=lambda label: (0, float(label), label) if _is_whole(label) else (1, 0, fold(label)))


def in_one_spelling(sites: Sequence[SiteLabels]) -> list[SiteLabels]:
    """With a `map` where the sites say yes and no in different ways. Other differences raise `InputError`."""
    first = sites[0].guess
    if not traits_of(first.task).exclusive:
        return list(sites)
    spelt = [set(map(fold, site.holders)) for site in sites]
    answers = {label for labels in spelt for label in labels if yes_or_no(label)}
    mostly = all(2 * sum(n for label, n in s.holders.items() if yes_or_no(label)) > s.holders.total() for s in sites)
    if mostly and len(answers) > len({*map(yes_or_no, answers)}):
        return [_as_yes_and_no(site) for site in sites]
    apart = [at for at, own in enumerate(spelt) if _disagree(spelt[0], own)]
    if apart and "map" not in first.columns.model_fields_set:
        one, other = sites[0], sites[apart[0]]
        raise InputError(
            f"{one.source} has the labels {listed(one.holders, 6)}, and {other.source} has "
            f"{listed(other.holders, 6)}. Say which mean the same, as in --set 'map.{first.columns.label}.OLD=NEW'. "
            "If they are different classes, add --set 'map={}'."
        )
    return list(sites)


def publishable(sites: Sequence[SiteLabels]) -> tuple[Counter[str], list[str]]:
    """The labels that the job may list, and warnings. Raises `InputError` if they are too few."""
    guessed, ids = sites[0].guess, set[str]().union(*(site.ids for site in sites))
    traits, totals = traits_of(guessed.task), merge_spellings(sum((site.holders for site in sites), Counter()))
    least = RARE if traits.independent else 0
    kept = Counter({label: n for label, n in totals.items() if n >= least and may_be_published(label, n, ids)})
    withheld, warnings = totals - kept, []
    column = shown(guessed.columns.label or guessed.columns.codes or guessed.columns.spans or "")
    if withheld and (not kept or (traits.exclusive and withheld.total() > _MOST_WITHHELD * totals.total())):
        if guessed.columns.join and all("\n" in label for label in withheld):
            raise InputError(
                f"In {guessed.columns.join.file}, many keys have rows that differ in {column}. Join on a finer "
                """key, as in --set join.file=FILE --set 'join.on=["patient_id", "visit"]'."""
            )
        raise InputError(
            f"{sites[0].source}: the column {column} holds values such as {listed(withheld, 3)}. Too few patients "
            "share them, or they look like ids, names, dates or free text, and every site is sent a job's labels. "
            "Name another column with --set label=COLUMN, or write the job's `labels` yourself."
        )
    if withheld:
        warnings.append(
            f"These values of {column} are left out of `labels`, since too few patients share them or they could "
            f"identify someone: {listed(withheld, 5)}. Add any that are true classes."
        )
    if rare := [label for label, count in kept.items() if count < RARE]:
        warnings.append(
            f"Fewer than {RARE} patients have the label {listed(rare)}. No epsilon covers the list of labels, which "
            "shows that they occur. Merge them with `map`, or leave them out with `exclude`."
        )
    return kept, warnings


def _disagree(one: set[str], other: set[str]) -> bool:
    """Of 0 and 1 at one site and 1 and 2 at another, the 1 is unlikely to be the same."""
    shifted = len(one) == len(other) == 2 and one != other and all(map(str.isdecimal, one | other))
    return shifted or (min(len(one), len(other)) > 1 and one.isdisjoint(other))


def _as_yes_and_no(site: SiteLabels) -> SiteLabels:
    columns, holders = site.guess.columns, Counter[str]()
    for label, count in site.holders.items():
        holders[yes_or_no(label) or label] += count
    new = {label: said for label in sorted(site.holders) if (said := yes_or_no(label)) and said != fold(label)}
    if new and (column := columns.label):
        renamed = Columns(map=columns.map | {column: columns.map.get(column, {}) | new}).over(columns)
        reasons = site.guess.reasons | {"map": "the files say yes and no in different ways"}
        site = replace(site, guess=Guess(site.guess.task, renamed, reasons))
    return replace(site, holders=holders)


def _labels(table: Table, guessed: Guess) -> Iterator[tuple[int, str]]:
    """Each with the position of its row."""
    columns, traits = guessed.columns, traits_of(guessed.task)
    if traits.per_token or (traits.independent and columns.codes):
        records = to_records(table, columns, guessed.task, [], strict=False).records
        yield from ((record.row, name) for record in records for name in record.ignored)
    rules = rules_of(columns)
    for at, row in enumerate(table.rows if traits.exclusive else ()):
        with suppress(UnusableRowError, RecursionError):
            if rules.passes(row):
                yield at, text_of(rules.mapped(row), columns.label or "label")


def _is_whole(value: str) -> bool:
    return fold(value).removeprefix("-").isdecimal()
