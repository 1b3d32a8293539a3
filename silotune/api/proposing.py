"""A commented job file, proposed from the user's own files."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from silotune.api.model_lock import model_lock
from silotune.data.advice import toml_value
from silotune.data.inspect.opening import settings_of
from silotune.data.inspect.outcomes import sites_of
from silotune.data.inspect.pairing import is_named_as_held_out
from silotune.data.inspect.proposal import Proposal, ProposedSite, propose
from silotune.data.readers.table import locate
from silotune.errors import InputError
from silotune.io.atomic import write_new
from silotune.io.decoding import is_valid
from silotune.io.files import full_path
from silotune.schema.columns import Columns
from silotune.schema.job import MAX_SITES
from silotune.schema.spec import Recipe
from silotune.schema.tasks import TaskName, traits_of

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EPSILON = 2.0
_HOLDOUT = 0.2
_LEAST_TO_HOLD_OUT = 20
_FEW_UNITS = 500
_MUCH_CUT = 0.2
_LONG = "the texts are long, and much of them would otherwise be cut."
_SHARING = (
    "Each site adds only a share of the noise, which trains a better model. Its epsilon then ASSUMES that at most one "
    "other site is dishonest and helps the server. `silotune plan` also shows the larger epsilon that holds if all do."
)


@dataclass(frozen=True)
class InitResult:
    """The job file that `init` wrote, and what it guessed."""

    job: Path
    guesses: list[str]
    warnings: list[str]


def init(
    files: Sequence[str | Path],
    out: str | Path = "job.toml",
    *,
    columns: Mapping[str, Any] | None = None,
    task: TaskName | None = None,
    model: str | None = None,
) -> InitResult:
    """Write a job file with a site for each training file. A name like north-test.csv marks a held-out file, and a
    file with no texts is joined to the notes whose key it has.

    `columns` holds keys of `[data]`, and the others are guessed; `{"unit": ""}` protects rows. `out` must be new.
    """
    out = full_path(out)
    if isinstance(files, str | Path) or not 0 < len(files) <= 2 * MAX_SITES:
        raise InputError(f"Give a list of data files, for between 1 and {MAX_SITES:,} sites.")
    if out.exists():
        raise InputError(f"{out} exists already. Choose another --out, or remove it.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist. Create it first.")
    keys, outcomes = dict(columns or {}), None
    if isinstance(join := keys.get("join"), dict) and join.keys() == {"file"}:
        outcomes = locate(str(keys.pop("join")["file"]), Path.cwd())
    given = settings_of(keys)
    sites = sites_of([locate(str(file), Path.cwd()) for file in files], given, outcomes)
    if len(sites) > MAX_SITES:
        raise InputError(f"These files make {len(sites):,} sites, above the limit of {MAX_SITES:,}. Give fewer.")
    proposal = propose(sites, given, task, without_unit=keys.get("unit") == "")
    if model:
        _check_model(proposal, model)
    if model and Path(model).is_dir():
        model = _from(out.parent, str(full_path(model)))
    text = "\n".join(_lines(proposal, model, out.parent, task_given=task is not None)) + "\n"
    if not is_valid(text):
        raise InputError("The name of a file or a column is not valid Unicode, so no job can name it. Rename it.")
    try:
        write_new(out, text.encode())
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
    return InitResult(out, list(_guesses(proposal, task_given=task is not None)), list(_warnings(proposal)))


def _check_model(proposal: Proposal, model: str) -> None:
    """As `plan` would. Only this needs PyTorch."""
    from silotune.training.architecture import Architecture
    from silotune.training.weights import initial_weights

    recipe = Recipe(model=model, task=proposal.task, labels=proposal.labels, range=proposal.range)
    with model_lock():
        architecture = Architecture.of(recipe)
        architecture.encoder(recipe.training)
        initial_weights(architecture, 0)


def _lines(proposal: Proposal, model: str | None, folder: Path, *, task_given: bool) -> Iterator[str]:
    traits = traits_of(proposal.task)
    yield from _comment("Proposed by `silotune init`. Read the guesses, then try `silotune plan` and `silotune run`.")
    yield "format = 1"
    yield from _comment("A Hugging Face id, or a folder." + ("" if model else " This one is small enough for a CPU."))
    yield f"model = {toml_value(model or (_GENERATOR if traits.generates else _ENCODER))}"
    yield from () if task_given else _comment(f"Guessed from the columns, out of {', '.join(get_args(TaskName))}.")
    yield f'task = "{proposal.task}"'
    if proposal.labels:
        yield from _comment("Read from your files. Every site is sent this list, and no epsilon covers it.")
        yield f"labels = {toml_value(proposal.labels)}"
    if proposal.range:
        yield from _comment("Rounded from your files. It is public, so replace it with what the scale itself allows.")
        yield f"range = {toml_value(proposal.range)}"
    if _holds_out(proposal):
        yield from _comment("No site has a held-out file, so this share of the units is scored on instead.")
        yield f"holdout = {_HOLDOUT}"

    common = _common(proposal)
    yield "\n[data]"
    yield from _keys(proposal.sites[0], common, folder)
    if not any(site.guess.columns.unit for site in proposal.sites):
        yield from _comment("Each row is protected on its own. If a patient can have several, name their id:")
        yield '# unit = "patient_id"'
    if _shares_noise(proposal):
        yield "\n[privacy]"
        yield from _comment(f"{_SHARING} To trust no other site, remove these two lines.")
        yield 'mechanism = "shared-noise"'
        yield "dishonest_sites = 1"
    if _reads_whole(proposal):
        yield "\n[training]"
        yield from _comment(f"Guessed: {_LONG} Reading all takes longer.")
        yield 'keep = "all"'
    for site in proposal.sites:
        yield f"\n[sites.{site.files.name if site.files.name.isascii() else toml_value(site.files.name)}]"
        yield f"train = {toml_value(_from(folder, site.files.train))}"
        if site.files.test:
            yield f"test = {toml_value(_from(folder, site.files.test))}"
        yield from _comment("The privacy budget: smaller protects more, and learns less. This one is only a start.")
        yield f"epsilon = {_EPSILON}"
        yield from _keys(site, {key: value for key, value in _settings(site).items() if key not in common}, folder)


def _keys(site: ProposedSite, settings: Mapping[str, Any], folder: Path) -> Iterator[str]:
    for key, value in settings.items():
        if reason := site.guess.reasons.get(key):
            yield from _comment(f"Guessed: {reason}.")
        written = value | {"file": _from(folder, value["file"])} if key == "join" else value
        yield f"{key} = {toml_value(written)}"


def _settings(site: ProposedSite) -> dict[str, Any]:
    settings = site.guess.columns.model_dump(exclude_unset=True)
    if (labels := settings.get("labels")) and all(label == column for label, column in labels.items()):
        settings["labels"] = list(labels)
    return {key: settings[key] for key in Columns.model_fields if key in settings}


def _common(proposal: Proposal) -> dict[str, Any]:
    """Rows that are left out are counted for each site, so that guess stays with the site."""
    first, *others = map(_settings, proposal.sites)
    for key in ("exclude", "filter"):
        if others and any(key in site.guess.reasons for site in proposal.sites):
            first.pop(key, None)
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def _units(site: ProposedSite) -> int:
    return site.check.units.count if site.check.units else site.check.records


def _shares_noise(proposal: Proposal) -> bool:
    """With two sites, the one other may be the dishonest one."""
    return len(proposal.sites) >= 3


def _reads_whole(proposal: Proposal) -> bool:
    cuts = [site.check.cut.share_of_tokens for site in proposal.sites if site.check.cut]
    return traits_of(proposal.task).pools and max(cuts, default=0) > _MUCH_CUT


def _holds_out(proposal: Proposal) -> bool:
    return all(not site.files.test and _units(site) >= _LEAST_TO_HOLD_OUT for site in proposal.sites)


def _guesses(proposal: Proposal, *, task_given: bool) -> Iterator[str]:
    if not task_given:
        yield f'task = "{proposal.task}": from the columns'
    if proposal.labels and not proposal.sites[0].guess.columns.labels:
        shown = toml_value(proposal.labels) if len(proposal.labels) <= 200 else f"{len(proposal.labels):,} labels"
        yield f"labels = {shown}: read from the training files"
    if proposal.range:
        yield f"range = {toml_value(proposal.range)}: rounded from the training files"
    if _reads_whole(proposal):
        yield f'training.keep = "all": {_LONG}'
    common = _common(proposal)
    for site in proposal.sites:
        for key, value in _settings(site).items():
            if key in site.guess.reasons and (key not in common or site is proposal.sites[0]):
                table = "" if key in common else f"sites.{site.files.name}."
                yield f"{table}{key} = {toml_value(value)}: {site.guess.reasons[key]}"
    for site in proposal.sites:
        held = f", and is scored on {Path(site.files.test).name!r}" if site.files.test else ""
        yield f"site {site.files.name} trains on {Path(site.files.train).name!r} at epsilon {_EPSILON:g}{held}"
    if _holds_out(proposal):
        yield f"holdout = {_HOLDOUT}: no site has a held-out file"
    if _shares_noise(proposal):
        yield f'privacy.mechanism = "shared-noise": there are {len(proposal.sites)} sites. {_SHARING}'


def _warnings(proposal: Proposal) -> Iterator[str]:
    yield from proposal.warnings
    for site in proposal.sites:
        warnings = [each for each in site.check.warnings if not (_reads_whole(proposal) and "`training.keep`" in each)]
        if site.files.unused:
            warnings.append(f"A site has one held-out file, so this is not used: {', '.join(site.files.unused)}.")
        if is_named_as_held_out(site.files.train):
            warnings.append("Its file is named like a held-out one, and is trained on, since it matches no other.")
        if (joined := site.check.joined) and (joined.unmatched or joined.repeated_keys):
            warnings.append(
                f"{joined.unmatched:,} notes have no row in the joined file, and {joined.repeated_keys:,} of its keys "
                "have several."
            )
        if not site.guess.columns.unit and not any("`unit`" in warning for warning in warnings):
            warnings.append("No column looks like a patient id, so each row is protected on its own.")
        if _units(site) < _FEW_UNITS:
            warnings.append(f"With only {_units(site):,} units, expect the noise to drown much of the signal.")
        yield from (f"{site.files.name}: {warning}" for warning in warnings)


def _from(folder: Path, source: str) -> str:
    """Relative where the file lies under the job's folder, so that the two can move together."""
    if source.startswith("hf:") or not Path(source).is_relative_to(folder):
        return source
    relative = Path(source).relative_to(folder).as_posix()
    return f"./{relative}" if relative.startswith(("~", "hf:")) else relative


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 110, initial_indent="# ", subsequent_indent="# ")
