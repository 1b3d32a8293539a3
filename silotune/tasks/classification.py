"""One label for each text. Of two labels, the second is the positive one."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from silotune.data.cells import Choices, Row, UnusableRowError, listed, shown, text_of, valid
from silotune.data.record import Example, Record
from silotune.schema.columns import Columns
from silotune.schema.metrics import MAX_CONFUSED
from silotune.tasks.base import HeadTask, TargetReader, Thresholds
from silotune.tasks.measures import CLASSES, CONFUSION, Measures, Tallies, log_softmax
from silotune.tasks.prediction import Prediction

if TYPE_CHECKING:
    from torch import Tensor


class UnknownLabelError(UnusableRowError):
    def __init__(self, value: str, labels: str) -> None:
        cause = f"the label {shown(value)} is not among the job's labels ({labels})" if value else "the label is empty"
        super().__init__(cause, "Rename it with `map`, or leave such rows out with `exclude`.")


class Classification(HeadTask):
    name = "classification"
    model_class, peft_type, pipeline = "SequenceClassification", "SEQ_CLS", "text-classification"
    problem_type, card_result = "single_label_classification", "logits.softmax(-1)"

    def reader(self, columns: Columns) -> TargetReader:
        names, all_named = Choices(self.labels), listed(self.labels)
        positions = {label: position for position, label in enumerate(self.labels)}

        def read(row: Row, _: str) -> dict[str, Any]:
            value = valid(text_of(row, columns.label or "label"), "label")
            if (label := names.find(value)) is None:
                raise UnknownLabelError(value, all_named)
            return {"label": positions[label]}

        return read

    def counts(self, records: Sequence[Record], columns: Columns) -> dict[str, int]:
        counts = Counter(record.label for record in records)
        return {label: counts[at] for at, label in enumerate(self.labels)}

    def errors(self, logits: "Tensor", examples: Sequence[Example], weights: "Tensor") -> "Tensor":
        """Class weights apply after clipping, and so not here."""
        labels = logits.new_tensor([[example.record.label] for example in examples]).long()
        return logits.softmax(1).scatter_add_(1, labels, logits.new_full(labels.shape, -1.0))

    def measure(self, examples: Sequence[Example], outputs: np.ndarray, thresholds: Thresholds) -> Measures:
        return single_label([example.record for example in examples], outputs, self.labels, thresholds)

    def baseline(self, measures: Measures) -> Measures:
        logits = np.tile(np.log(measures.truth.sum(0) + 1e-9), (len(measures.records), 1))
        return single_label(measures.records, logits, self.labels)

    def bounded(self, tallies: Tallies) -> Tallies:
        return {key: rows for key, rows in tallies.items() if key != CONFUSION}

    def squared_norm(self, supervised: Sequence[str]) -> float:
        """A wrong answer marks two classes."""
        return 2.0

    def predict(self, example: Example, output: np.ndarray, thresholds: Thresholds) -> Prediction:
        chances = log_softmax(output[None])
        said = self.labels[_said(chances, self.labels, thresholds)[0]]
        probabilities = dict(zip(self.labels, np.exp(chances[0]).tolist(), strict=True))
        return Prediction(example.record.row + 1, (said,), probabilities)

    def thresholds(self, probability: float) -> dict[str, float] | None:
        return {self.labels[1]: probability} if len(self.labels) == 2 else None


def single_label(
    records: Sequence[Record], logits: np.ndarray, labels: Sequence[str], thresholds: Thresholds | None = None
) -> Measures:
    classes, chances = np.arange(len(labels)), log_softmax(logits)
    truth = np.array([record.label for record in records], dtype=int)[:, None] == classes
    said = _said(chances, labels, thresholds or {})[:, None] == classes
    tallies = {
        CLASSES: np.stack([truth & said, ~truth & said, truth & ~said], axis=2).astype(float),
        "loss": np.column_stack([-chances[truth], np.ones(len(records))]),
    }
    if 2 < len(labels) <= MAX_CONFUSED:
        tallies[CONFUSION] = (truth[:, :, None] & said[:, None]).astype(float)
    return Measures(records, tallies, labels, chances, truth.astype(int))


def _said(chances: np.ndarray, labels: Sequence[str], thresholds: Thresholds) -> np.ndarray:
    if len(labels) == 2 and labels[1] in thresholds:
        return (np.exp(chances[:, 1]) >= thresholds[labels[1]]).astype(int)
    return chances.argmax(1)
