"""A number for each text. The job's public range bounds what one row can add to a gradient's scale or to a score."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from silotune.data.cells import Row, UnusableRowError, shown, text_of
from silotune.data.record import Example, Record
from silotune.schema.columns import Columns
from silotune.tasks.base import HeadTask, TargetReader, Thresholds
from silotune.tasks.measures import MOMENTS, Measures, Tallies
from silotune.tasks.prediction import Prediction

if TYPE_CHECKING:
    from torch import Tensor

# One comma before exactly three digits could be a decimal comma or a thousands separator.
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*|,(?!\d{3}$)\d+)?|\.\d+|0,\d{3})(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


class Regression(HeadTask):
    name = "regression"
    model_class, peft_type, pipeline = "SequenceClassification", "SEQ_CLS", "text-classification"
    problem_type, card_result = "regression", "logits.clamp({low}, {high})"

    def reader(self, columns: Columns) -> TargetReader:
        def read(row: Row, _: str) -> dict[str, Any]:
            text = text_of(row, columns.label or "label")
            if (value := number_in(text)) is None:
                raise UnusableRowError(
                    f"the label {shown(text)} is not a plain number" if text else "the label is empty",
                    "Write numbers as in 1250.5, with no unit, or leave such rows out with `exclude`.",
                )
            return {"value": value}

        return read

    def counts(self, records: Sequence[Record], columns: Columns) -> dict[str, int]:
        return {}

    def warnings(self, records: Sequence[Record]) -> list[str]:
        low, high = self.range or (-math.inf, math.inf)
        outside = sum(not low <= record.value <= high for record in records)
        return [f"Values outside `range`, which count as its nearer end: {outside:,}."] if outside else []

    def errors(self, logits: "Tensor", examples: Sequence[Example], weights: "Tensor") -> "Tensor":
        """Of half the squared error, in halves of the range, and by a logit in that same unit."""
        low, high = self._ends
        values = logits.new_tensor([[example.record.value] for example in examples]).clamp(low, high)
        return (logits - values) * (2 / (high - low))

    def measure(self, examples: Sequence[Example], outputs: np.ndarray, thresholds: Thresholds) -> Measures:
        return self._measured([example.record for example in examples], outputs[:, 0])

    def baseline(self, measures: Measures) -> Measures:
        values = [record.value for record in measures.records]
        return self._measured(measures.records, np.full(len(values), np.median(values)))

    def bounded(self, tallies: Tallies) -> Tallies:
        """The median ties every row to the others."""
        return {key: rows for key, rows in tallies.items() if key != "majority_mae"}

    def squared_norm(self, supervised: Sequence[str]) -> float:
        """Six moments, and the absolute error with its count."""
        return 8.0

    def predict(self, example: Example, output: np.ndarray, thresholds: Thresholds) -> Prediction:
        return Prediction(example.record.row + 1, value=float(output.astype(float).clip(*self._ends)[0]))

    @property
    def _ends(self) -> tuple[float, float]:
        assert self.range is not None
        return self.range[0], self.range[1]

    def _measured(self, records: Sequence[Record], said: np.ndarray) -> Measures:
        (low, high), ones = self._ends, np.ones(len(records))
        values = np.array([record.value for record in records])
        x, y = ((each.astype(float).clip(low, high) - low) / (high - low) for each in (said, values))
        tallies = {
            MOMENTS: np.column_stack([ones, x, y, x * x, y * y, x * y]),
            "mae": np.column_stack([abs(x - y), ones]),
            "majority_mae": np.column_stack([abs(np.median(y) - y) if len(y) else y, ones]),
            "loss": np.column_stack([2 * (x - y) ** 2, ones]),
        }
        return Measures(records, tallies, width=high - low)


def number_in(text: str) -> float | None:
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return value if math.isfinite(value) else None
