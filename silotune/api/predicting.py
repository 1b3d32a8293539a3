"""Using a trained adapter on new text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from scipy.special import expit, softmax

from silotune.api.model_lock import model_lock
from silotune.data.readers.table import locate, read_table
from silotune.data.record import Record, Turn
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.io.files import describe, read_toml
from silotune.schema.columns import Columns
from silotune.schema.run import AdapterInfo
from silotune.schema.settings import Compute
from silotune.schema.spec import Recipe
from silotune.server_app.folder import RunFolder
from silotune.training.adapter import find_adapter, load_info, load_weights
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.inference import class_logits, generate, prompts_for
from silotune.training.learner import Learner


@dataclass(frozen=True)
class Prediction:
    row: int
    """Position of the input, from 1."""
    labels: tuple[str, ...] = ()
    """Classification: the one likeliest label. Multi-label: all that are likelier than not."""
    probabilities: dict[str, float] = field(default_factory=dict)
    text: str | None = None
    """Generation: the answer."""
    stopped: bool | None = None
    """Generation: whether the answer ended by itself, within `max_new_tokens`."""


@model_lock()
def predict(
    run: str | Path,
    texts: Sequence[str | tuple[str, str]] = (),
    *,
    file: str | Path | None = None,
    columns: Mapping[str, Any] | None = None,
    model: str | None = None,
    device: str = "auto",
    max_new_tokens: int = 256,
    stream: bool | None = None,
) -> list[Prediction]:
    """Predict for `texts` or for each row of `file`, with a run folder or an adapter folder.

    A file is read with the job's templates; `columns` overrides any key of `[data]`. `model` says where the base
    model is, if it has moved. `stream` reads the frozen layers from disk one at a time, as a run that streamed does
    by default.
    """
    if bool(texts) == (file is not None) or isinstance(texts, str):
        raise InputError("Give either a list of texts or a file to predict for.")
    folder = find_adapter(Path(run))
    info = load_info(folder)
    try:
        # Predictions should not depend on the machine, and should equal those of stock code.
        compute = Compute(device=device, precision="fp32", stream=_streamed(folder) if stream is None else stream)
        given = Columns.model_validate(dict(columns or {}))
    except ValidationError as error:
        raise InputError(describe(error)) from None
    records = typed_inputs(texts, info) if file is None else read_inputs(locate(str(file), Path.cwd()), given, info)
    recipe = info.recipe
    architecture = Architecture.of(recipe, model)
    weights, encoder = load_weights(folder, architecture), architecture.encoder(recipe.training)
    learner = Learner(load_backbone(architecture, compute), recipe)

    if recipe.task == "generation":
        prompts = prompts_for(learner, encoder, records, max_new_tokens)
        return answered(records, generate(learner, weights, prompts, encoder.stop_ids, max_new_tokens))
    return classified(records, class_logits(learner, weights, encoder.prompts(records)), recipe)


def _streamed(adapter: Path) -> bool:
    run = RunFolder(adapter.absolute().parent)
    if not (run.manifest.is_file() and run.job.is_file()) or run.is_split():
        return False
    return Compute.model_validate(read_toml(run.job).get("compute", {})).stream


def answered(records: Sequence[Record], answers: Sequence[tuple[str, bool]]) -> list[Prediction]:
    return [Prediction(r.row + 1, text=text, stopped=ended) for r, (text, ended) in zip(records, answers, strict=True)]


def classified(records: Sequence[Record], logits: np.ndarray, recipe: Recipe) -> list[Prediction]:
    several, predictions = recipe.task == "multi-label", []
    for record, row in zip(records, expit(logits) if several else softmax(logits, axis=1), strict=True):
        chances = dict(zip(recipe.labels, row.tolist(), strict=True))
        labels = [label for label, p in chances.items() if p > 0.5] if several else [recipe.labels[row.argmax()]]
        predictions.append(Prediction(record.row + 1, tuple(labels), chances))
    return predictions


def read_inputs(source: str, given: Columns, info: AdapterInfo) -> list[Record]:
    columns, recipe = given.over(info.columns), info.recipe
    return to_records(
        read_table(source, columns), columns, recipe.task, recipe.labels, strict=True, labelled=False
    ).records


def typed_inputs(texts: Sequence[str | tuple[str, str]], info: AdapterInfo) -> list[Record]:
    records = []
    for row, item in enumerate(texts):
        text, pair = (item, None) if isinstance(item, str) else item
        if (pair is None) != (info.columns.text_pair is None):
            wanted = "pairs of texts" if pair is None else "single texts"
            raise InputError(f"This adapter was trained on {wanted}. Give it the same.")
        if info.recipe.task == "generation" and not info.columns.is_plain_text:
            records.append(Record(row, str(row), turns=(Turn("user", text),)))
        else:
            records.append(Record(row, str(row), text, pair))
    return records
