"""Using a trained adapter on new text."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from silotune.api.model_lock import model_lock
from silotune.data.cells import UnusableRowError, listed, shown, text_of, valid
from silotune.data.inspect.lengths import Ruler
from silotune.data.readers.table import locate, read_table
from silotune.data.record import Example, Record, Turn
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.io.files import describe, read_toml
from silotune.schema.calibration import Calibration
from silotune.schema.columns import Columns
from silotune.schema.metrics import NEW_TOKENS
from silotune.schema.run import AdapterInfo
from silotune.schema.settings import Compute
from silotune.schema.spec import Recipe
from silotune.server_app.adapters import open_adapter
from silotune.server_app.folder import RunFolder
from silotune.tasks import HeadTask, head_task, task_of
from silotune.tasks.base import Outputs, Thresholds
from silotune.tasks.prediction import Prediction
from silotune.training.adapter import load_calibration, load_info, load_weights
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.calibration import calibrated
from silotune.training.inference import class_logits, generate, prompts_for
from silotune.training.learner import Learner

log = logging.getLogger(__name__)


@model_lock()
def predict(
    run: str | Path,
    texts: Sequence[str | tuple[str, str]] = (),
    *,
    file: str | Path | None = None,
    columns: Mapping[str, Any] | None = None,
    model: str | None = None,
    device: str = "auto",
    max_new_tokens: int = NEW_TOKENS,
    stream: bool | None = None,
    keep: Sequence[str] = (),
    threshold: float | None = None,
) -> list[Prediction]:
    """Predict for `texts` or for each row of `file`, with a run folder or an adapter folder.

    A file is read with the job's templates; `columns` overrides any key of `[data]`. `model` says where the base
    model is, if it has moved. `stream` reads the frozen layers from disk one at a time, as a run that streamed does
    by default. The file's columns that `keep` names are copied into the predictions. `threshold` is the probability
    from which a label is given, in place of the adapter's own.
    """
    if bool(texts) == (file is not None) or isinstance(texts, str):
        raise InputError("Give either a list of texts or a file to predict for.")
    folder = open_adapter(Path(run))
    info = load_info(folder)
    try:
        # Predictions should not depend on the machine, and should equal those of stock code.
        compute = Compute(device=device, precision="fp32", stream=_streamed(folder) if stream is None else stream)
        given = Columns.model_validate(dict(columns or {}))
    except ValidationError as error:
        raise InputError(describe(error)) from None
    if keep and (file is None or isinstance(keep, str)):
        raise InputError("`keep` takes a list of a file's columns. Give a file, or leave it out.")
    recipe, calibration, kept = info.recipe, load_calibration(folder), list[dict[str, str]]()
    thresholds = _thresholds(recipe, calibration, threshold)
    if file is None:
        records = typed_inputs(texts, info)
    else:
        records, kept = read_inputs(locate(str(file), Path.cwd()), given, info, keep)
    architecture = Architecture.of(recipe, model)
    weights, encoder = load_weights(folder, architecture), architecture.encoder(recipe.training)
    learner = Learner(load_backbone(architecture, compute), recipe)

    if recipe.traits.generates:
        prompts = prompts_for(learner, encoder, records, max_new_tokens)
        found = answered(records, generate(learner, weights, prompts, encoder.stop_ids, max_new_tokens))
    else:
        prompts = encoder.prompts(records)
        found = classified(
            prompts, calibrated(class_logits(learner, weights, prompts), calibration), recipe, thresholds
        )
    longest = max(len(prompt.ids) for prompt in prompts)
    # A prompt leaves room for its answer, so there the longest shows where the cut was.
    if recipe.traits.generates or longest == encoder.max_length:
        _say_what_is_cut(records, Ruler(longest, architecture.source, recipe.cuts_texts))
    return [replace(each, kept=cells) for each, cells in zip(found, kept, strict=True)] if keep else found


def _thresholds(recipe: Recipe, calibration: Calibration | None, threshold: float | None) -> Thresholds:
    if threshold is None:
        return calibration.thresholds if calibration else {}
    if not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold}. Give a probability from 0 to 1.")
    task = task_of(recipe)
    if not (isinstance(task, HeadTask) and (thresholds := task.thresholds(threshold))):
        raise InputError("A threshold needs two labels, a multi-label task or entities. Leave it out.")
    return thresholds


def _say_what_is_cut(records: Sequence[Record], ruler: Ruler) -> None:
    if rows := [str(record.row + 1) for record in records if ruler.unread(record, ruler.tokens(record))]:
        named = ", ".join(rows[:5]) + (f" and {len(rows) - 5:,} more" if len(rows) > 5 else "")
        log.warning("Texts are cut at %d tokens, so part of these rows was not read: %s.", ruler.limit, named)


def _streamed(adapter: Path) -> bool:
    run = RunFolder(adapter.absolute().parent)
    if not (run.manifest.is_file() and run.job.is_file()) or run.is_split():
        return False
    try:
        return Compute.model_validate(read_toml(run.job).get("compute", {})).stream
    except (InputError, ValidationError):
        log.warning("%s is damaged, so the frozen layers are not streamed. The answers do not depend on it.", run.job)
        return False


def answered(records: Sequence[Record], answers: Sequence[tuple[str, bool]]) -> list[Prediction]:
    return [Prediction(r.row + 1, text=text, stopped=ended) for r, (text, ended) in zip(records, answers, strict=True)]


def classified(
    examples: Sequence[Example], outputs: Outputs, recipe: Recipe, thresholds: Thresholds
) -> list[Prediction]:
    task = head_task(recipe)
    return [task.predict(example, output, thresholds) for example, output in zip(examples, outputs, strict=True)]


def read_inputs(
    source: str, given: Columns, info: AdapterInfo, keep: Sequence[str] = ()
) -> tuple[list[Record], list[dict[str, str]]]:
    """The records, and for each its cells in the columns to keep."""
    columns, recipe = given.over(info.columns), info.recipe
    table = read_table(source, columns)
    for column in keep:
        if not table.holds(column):
            raise InputError(f"{source} has no column {shown(column)} to keep. Choose from {listed(table.columns)}.")
    records = to_records(table, columns, recipe.task, recipe.labels, strict=True, labelled=False).records
    try:
        return records, [
            {column: valid(text_of(table.rows[r.row], column), column) for column in keep} for r in records
        ]
    except UnusableRowError as error:
        raise InputError(f"{source}: {error.cause}. {error.fix}") from None


def typed_inputs(texts: Sequence[str | tuple[str, str]], info: AdapterInfo) -> list[Record]:
    records = []
    for row, item in enumerate(texts):
        text, pair = (item, None) if isinstance(item, str) else item
        if (pair is None) != (info.columns.text_pair is None):
            wanted = "pairs of texts" if pair is None else "single texts"
            raise InputError(f"This adapter was trained on {wanted}. Give it the same.")
        if info.recipe.traits.generates and not info.columns.is_plain_text:
            records.append(Record(row, str(row), turns=(Turn("user", text),)))
        else:
            records.append(Record(row, str(row), text, pair))
    return records
