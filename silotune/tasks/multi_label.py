"""Any number of labels for each text: from a column for each label, or from one cell that lists codes."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from silotune.data.cells import Choices, Row, UnusableRowError, as_text, cell_of, shown, text_of
from silotune.data.readers.limits import check_nesting
from silotune.data.record import UNSUPERVISED, Example, Record
from silotune.schema.columns import Columns
from silotune.tasks.base import HeadTask, TargetReader, Thresholds
from silotune.tasks.measures import FLAGS, Measures, log_sigmoid
from silotune.tasks.prediction import Prediction

if TYPE_CHECKING:
    from torch import Tensor

_FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0, "": UNSUPERVISED}
FLAG_VALUES = frozenset(_FLAGS)
_FLAG_WORDS = Choices(_FLAGS)
_SEPARATORS = re.compile(r"[;,|\n]")


class MultiLabel(HeadTask):
    name = "multi-label"
    model_class, peft_type, pipeline = "SequenceClassification", "SEQ_CLS", "text-classification"
    problem_type, card_result = "multi_label_classification", "logits.sigmoid()"

    def target_columns(self, columns: Columns) -> list[tuple[str, str]]:
        if columns.codes:
            return [("codes", columns.codes)]
        return [("labels", column) for column in self._columns(columns).values()]

    def default_targets(self) -> dict[str, Any]:
        return {"labels": self.labels}

    def supervised(self, columns: Columns) -> list[str]:
        return self.labels if columns.codes else list(self._columns(columns))

    def reader(self, columns: Columns) -> TargetReader:
        own, names = self._columns(columns), Choices(self.labels)
        positions = {label: position for position, label in enumerate(self.labels)}

        def flags(row: Row, _: str) -> dict[str, Any]:
            return {"flags": tuple(_flag(row, own.get(label)) for label in self.labels)}

        def codes(row: Row, _: str) -> dict[str, Any]:
            found = {code: names.find(code) for code in codes_in(cell_of(row, columns.codes or ""))}
            known = sorted({positions[label] for label in found.values() if label is not None})
            return {"codes": tuple(known), "ignored": tuple(code for code, label in found.items() if label is None)}

        return codes if columns.codes else flags

    def counts(self, records: Sequence[Record], columns: Columns) -> dict[str, int]:
        held, totals = {*self.supervised(columns)}, (flags_of(records, len(self.labels)) == 1).sum(0).tolist()
        return {label: total for label, total in zip(self.labels, totals, strict=True) if label in held}

    def errors(self, logits: "Tensor", examples: Sequence[Example], weights: "Tensor") -> "Tensor":
        flags = logits.new_tensor(flags_of([example.record for example in examples], len(self.labels)))
        missed = -weights.to(logits) * (-logits).sigmoid()
        return missed.where(flags == 1, logits.sigmoid()).where(flags != UNSUPERVISED, 0.0)

    def measure(self, examples: Sequence[Example], outputs: np.ndarray, thresholds: Thresholds) -> Measures:
        return multi_label([example.record for example in examples], outputs, self.labels, thresholds)

    def baseline(self, measures: Measures) -> Measures:
        yes, no = ((measures.truth == side).sum(0) + 1e-9 for side in (1, 0))
        return multi_label(measures.records, np.tile(np.log(yes / no), (len(measures.records), 1)), self.labels)

    def squared_norm(self, supervised: Sequence[str]) -> float:
        """Each label marks one of its four counts."""
        return len(supervised)

    def predict(self, example: Example, output: np.ndarray, thresholds: Thresholds) -> Prediction:
        said = tuple(self.labels[at] for at in np.flatnonzero(_said(output, self.labels, thresholds)))
        probabilities = dict(zip(self.labels, np.exp(log_sigmoid(output)).tolist(), strict=True))
        return Prediction(example.record.row + 1, said, probabilities)

    def thresholds(self, probability: float) -> dict[str, float] | None:
        return dict.fromkeys(self.labels, probability)

    def _columns(self, columns: Columns) -> dict[str, str]:
        """The column of each of the job's labels that is supervised here."""
        if columns.labels is None:
            return {label: label for label in self.labels}
        job = Choices(self.labels)
        # A label that is declared in the job's own spelling wins over one that only matches loosely.
        declared = {job.find(name): column for name, column in columns.labels.items()} | dict(columns.labels)
        return {label: declared[label] for label in self.labels if label in declared}


def codes_in(cell: Any) -> list[str]:
    """From a list, a list that is written as JSON, or text such as `I10;E11.9`."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            # As a number, the code 250.10 would become 250.1.
            cell = json.loads(cell, parse_float=str, parse_int=str)
        except ValueError:
            raise UnusableRowError(
                "the codes are not valid JSON", 'Write them as ["I10", "E11.9"] or I10;E11.9.'
            ) from None
    check_nesting(cell)
    items = cell if isinstance(cell, list | tuple) else _SEPARATORS.split(as_text(cell))
    return [code for code in map(as_text, items) if code]


def flags_of(records: Sequence[Record], labels: int) -> np.ndarray:
    """`[rows, labels]`: 1, 0 or `UNSUPERVISED`."""
    flags = np.zeros((len(records), labels), np.int8)
    for row, record in zip(flags, records, strict=True):
        if record.flags:
            row[:] = record.flags
        else:
            row[list(record.codes)] = 1
    return flags


def multi_label(
    records: Sequence[Record], logits: np.ndarray, labels: Sequence[str], thresholds: Thresholds | None = None
) -> Measures:
    """Each label is a two-class task on the rows that have it; the totals are means over the labels."""
    flags = flags_of(records, len(labels))
    yes, no, said, known = flags == 1, flags == 0, _said(logits, labels, thresholds or {}), flags != UNSUPERVISED
    losses = np.where(known, -log_sigmoid(np.where(yes, logits, -logits)), 0.0)
    tallies = {
        FLAGS: np.stack([yes & said, no & said, yes & ~said, no & ~said], axis=2).astype(float),
        "loss": np.column_stack([losses.sum(1), known.sum(1)]),
    }
    return Measures(records, tallies, labels, log_sigmoid(logits), flags)


def _said(logits: np.ndarray, labels: Sequence[str], thresholds: Thresholds) -> np.ndarray:
    if not thresholds:
        return logits > 0
    least = np.array([thresholds.get(label, np.nan) for label in labels])
    return np.where(np.isnan(least), logits > 0, np.exp(log_sigmoid(logits)) >= least)


def _flag(row: Row, column: str | None) -> int:
    value = "" if column is None else text_of(row, column)
    if (word := _FLAG_WORDS.find(value)) is None:
        raise UnusableRowError(
            f"the column {shown(column or '')} holds {shown(value)}",
            "Use 1 or 0, true or false, yes or no, or an empty cell; `map` can rename other values.",
        )
    return _FLAGS[word]
