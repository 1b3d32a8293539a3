"""Recalibrating an adapter on a file that is on this machine."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from silotune.api.evaluating import job_for_a_file, read_labelled
from silotune.api.exporting import check_destination
from silotune.api.model_lock import model_lock
from silotune.data.readers.table import locate
from silotune.errors import FullDiskError, InputError
from silotune.eval.calibrating import fit_exactly
from silotune.io.checksums import checksummed_folder
from silotune.io.files import describe, full_path
from silotune.schema.calibration import Calibrating, Calibration
from silotune.server_app.adapters import open_adapter
from silotune.server_app.card import recalibrated_card
from silotune.training.adapter import load_info, load_weights, save_adapter
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.calibration import folded
from silotune.training.inference import class_logits
from silotune.training.learner import Learner


@model_lock()
def calibrate(
    run: str | Path,
    file: str | Path,
    out: str | Path,
    *,
    sensitivity: float | None = None,
    ppv: float | None = None,
    overrides: Sequence[str] = (),
    model: str | None = None,
) -> Calibration:
    """Write to `out` a copy of the adapter that is calibrated on a labelled file, with a threshold if one is asked for.

    Nothing is charged, since nothing is sent. No guarantee covers the file's rows, so keep the copy with them.
    `overrides` are `key.path=value`, such as `data.label=outcome`.
    """
    adapter, out = open_adapter(Path(run), with_card=True), full_path(out)
    check_destination(out, adapter)
    info = load_info(adapter)
    if not info.recipe.traits.classifies:
        raise InputError(
            f"Only a classifier has probabilities to calibrate, and this adapter is for {info.recipe.task}."
        )
    try:
        target = Calibrating(sensitivity=sensitivity, ppv=ppv)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    if target.has_target and not info.recipe.is_yes_or_no:
        raise InputError("A threshold needs two labels, or a multi-label task. Leave out --sensitivity and --ppv.")
    job, recipe = job_for_a_file(adapter, None, None, overrides), info.recipe.model_copy(update={"calibration": target})
    records, architecture = read_labelled(locate(str(file), Path.cwd()), job), Architecture.of(recipe, model)
    examples = [example for example in architecture.encoder(recipe.training).encode(records) if example]
    weights, learner = load_weights(adapter, architecture), Learner(load_backbone(architecture, job.compute), recipe)
    fitted = fit_exactly(recipe, class_logits(learner, weights, examples), [each.record for each in examples], "own")
    if fitted is None:
        raise InputError(f"{file} is too small to calibrate on. Give it 20 rows or more, and 5 of each answer.")
    weights, calibration = folded(recipe, architecture, weights, fitted)
    try:
        with checksummed_folder(out) as partial:
            shutil.copytree(adapter, partial, dirs_exist_ok=True)
            save_adapter(partial, info, weights, architecture.source, calibration)
            card = partial / "README.md"
            card.write_text(recalibrated_card(card.read_text("utf-8") if card.exists() else "", calibration), "utf-8")
    except FullDiskError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another place.") from None
    return calibration
