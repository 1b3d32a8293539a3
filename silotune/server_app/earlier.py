"""`start_from`: an earlier adapter's weights, and the runs behind them."""

import json
import logging
from pathlib import Path

from silotune.data.cells import listed
from silotune.errors import InputError
from silotune.io.files import load_json
from silotune.schema.job import Job
from silotune.schema.run import EarlierRun, Summary
from silotune.schema.spec import Recipe
from silotune.training.adapter import INFO, load_calibration, load_info, load_weights
from silotune.training.architecture import Architecture, Weights

log = logging.getLogger(__name__)


def earlier_weights(job: Job, folder: Path, start: Weights) -> Weights:
    """`start`, with what the adapter holds in its place. The rows of the head follow their labels."""
    architecture, theirs = Architecture.of(job), load_info(folder).recipe if (folder / INFO).exists() else None
    _check_label_words(job, folder)
    _check_fitted_a(job, theirs, folder)
    # Equal shapes do not make equal meanings.
    if (
        theirs
        and (theirs.task, theirs.range) != (job.task, job.range)
        and not (theirs.traits.classifies and job.traits.classifies)
    ):
        wanted = f"{theirs.task} in the range {theirs.range}" if theirs.range else theirs.task
        raise InputError(f"The adapter in {folder} is for {wanted}. Give the job the same, or remove `start_from`.")
    if theirs and (lost := [label for label in theirs.labels if label not in {*job.labels}]):
        raise InputError(f"The adapter in {folder} has the labels {listed(lost)}, which the job lacks. Add them.")
    before = job.model_copy(update={"labels": theirs.labels}) if theirs else job
    weights, places = (
        load_weights(folder, Architecture.of(before), headless=True),
        {n: i for i, n in enumerate(job.outputs)},
    )
    for name in architecture.head_tensors & weights.keys():
        grown = start[name].copy()
        grown[[places[output] for output in before.outputs]] = weights[name]
        weights[name] = grown
    rescale = 1.0 if architecture.full else _scaling(job, folder, architecture) / architecture.scaling
    return start | {name: value * rescale if ".lora_B." in name else value for name, value in weights.items()}


def earlier_runs(folder: Path) -> list[EarlierRun]:
    """Oldest first. An adapter that does not say what it spent may still lie in a run folder that does."""
    if not (folder / INFO).exists():
        return [EarlierRun(run=None, spent={})]
    info, summary = load_info(folder), folder.absolute().with_name("summary.json")
    spent = info.spent
    if not spent and info.run and summary.is_file() and folder.name == "adapter":
        spent = spent_in(load_json(summary, Summary))
    if (calibration := load_calibration(folder)) and calibration.source == "own":
        spent = spent | {"(afterwards)": "recalibrated on a file's exact labels, with NO GUARANTEE for those in it"}
    return [*info.earlier, EarlierRun(run=info.run, spent=spent)]


def spent_in(summary: Summary) -> dict[str, str]:
    return {name: site.privacy.statement for name, site in summary.sites.items()}


def _check_fitted_a(job: Job, theirs: Recipe | None, folder: Path) -> None:
    was, wanted = (bool(each and each.stages and each.stages.fit_a) for each in (theirs, job))
    if wanted and not was:
        raise InputError(
            f"The adapter in {folder} has no fitted A, so the steps would not suit it. Remove `stages.fit_a`."
        )
    if was and not wanted:
        log.warning(
            "The adapter in %s has a fitted A, which this job's optimizer may undo. Set `stages.fit_a = true`.", folder
        )


def _check_label_words(job: Job, folder: Path) -> None:
    theirs = load_info(folder).recipe.label_words if (folder / INFO).exists() else None
    if theirs == job.label_words:
        return
    if theirs is None:
        raise InputError(f"The adapter in {folder} has no label words. Remove [label_words], or `start_from`.")
    raise InputError(
        f"The adapter in {folder} has the prompt {theirs.prompt!r} and the words {theirs.words}. Give the job the same "
        "[label_words]."
    )


def _scaling(job: Job, folder: Path, architecture: Architecture) -> float:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        scaling = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{folder} has no readable adapter_config.json. Copy the whole adapter folder.") from None
    if (config.get("alpha_pattern") or {}) != ({architecture.head: architecture.labels} if job.label_words else {}):
        raise InputError(f"The adapter in {folder} has an alpha for each layer. Start from one with a single alpha.")
    return scaling
