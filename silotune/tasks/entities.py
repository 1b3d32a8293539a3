"""Labelled spans of characters in a text of any length. `data/tagging.py` turns them into a tag for each token."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from silotune.data.cells import Choices, Row, cell_of
from silotune.data.record import UNTAGGED, Example, Record, Span
from silotune.data.spans import spans_in, without_overlaps
from silotune.errors import RunError
from silotune.schema.columns import Columns
from silotune.tasks.base import HeadTask, TargetReader, Thresholds
from silotune.tasks.measures import SPANS, Measures, Tallies, log_softmax
from silotune.tasks.prediction import Entity, Prediction

if TYPE_CHECKING:
    from torch import Tensor

SURE_BEGINNING = 0.95


class Entities(HeadTask):
    name = "entities"
    model_class, peft_type, pipeline = "TokenClassification", "TOKEN_CLS", "token-classification"
    problem_type, card_result = None, "logits.softmax(-1)"

    def reader(self, columns: Columns) -> TargetReader:
        names, positions = Choices(self.labels), {label: position for position, label in enumerate(self.labels)}

        def read(row: Row, text: str) -> dict[str, Any]:
            found = [(*span, names.find(span[2])) for span in spans_in(cell_of(row, columns.spans or "spans"), text)]
            known = [Span(start, end, positions[label]) for start, end, _, label in found if label is not None]
            return {"spans": without_overlaps(known), "ignored": tuple(name for *_, name, label in found if not label)}

        return read

    def counts(self, records: Sequence[Record], columns: Columns) -> dict[str, int]:
        counts = Counter(span.label for record in records for span in record.spans)
        return {label: counts[at] for at, label in enumerate(self.labels)}

    def errors(self, logits: "Tensor", examples: Sequence[Example], weights: "Tensor") -> "Tensor":
        """Of the sum over the tokens of these windows. A token outside every entity weighs 1."""
        tags = logits.new_tensor([tag for example in examples for tag in example.tags]).long()[:, None]
        errors = logits.softmax(1).scatter_add_(1, tags.clamp(min=0), logits.new_full(tags.shape, -1.0))
        by_tag = logits.new_ones(logits.shape[1])
        by_tag[1:] = weights.to(logits).repeat_interleave(2)
        return (errors * by_tag[tags]).where(tags != UNTAGGED, 0.0)

    def measure(self, examples: Sequence[Example], outputs: Sequence[np.ndarray], thresholds: Thresholds) -> Measures:
        counts, losses = np.zeros((len(examples), len(self.labels), 3)), np.zeros((len(examples), 2))
        for row, (example, logits) in enumerate(zip(examples, outputs, strict=True)):
            said, true = {span for span, _ in self._found(example, logits, thresholds)}, {*example.record.spans}
            for column, spans in enumerate((said & true, said - true, true - said)):
                np.add.at(counts[row, :, column], [span.label for span in spans], 1)
            tags = [tag for window in example.windows for tag in window.tags if tag != UNTAGGED]
            losses[row] = -log_softmax(logits)[range(len(tags)), tags].sum(), len(tags)
        return Measures([example.record for example in examples], {SPANS: counts, "loss": losses}, self.labels)

    def baseline(self, measures: Measures) -> Measures:
        """It finds nothing."""
        counts = np.zeros_like(measures.tallies[SPANS])
        counts[..., 2] = measures.tallies[SPANS][..., [0, 2]].sum(-1)
        return Measures(measures.records, {SPANS: counts}, self.labels)

    def bounded(self, tallies: Tallies) -> Tallies:
        """A row with many entities counts as much as one with a few."""
        norms = np.sqrt(np.square(tallies[SPANS]).sum((1, 2), keepdims=True))
        return tallies | {SPANS: tallies[SPANS] / np.maximum(norms, 1.0)}

    def squared_norm(self, supervised: Sequence[str]) -> float:
        return 1.0

    def predict(self, example: Example, output: np.ndarray, thresholds: Thresholds) -> Prediction:
        if not np.isfinite(output).all():
            # Finding nothing would let the whole note through `--redact`.
            raise RunError(f"The model's scores for row {example.record.row + 1} are not finite. Check the adapter.")
        text, found = example.record.text, self._found(example, output, thresholds)
        entities = tuple(Entity(s.start, s.end, self.labels[s.label], text[s.start : s.end], p) for s, p in found)
        ends = [0, *(entity.end for entity in entities)]
        parts = [f"{text[end : entity.start]}[{entity.label}]" for end, entity in zip(ends, entities, strict=False)]
        return Prediction(example.record.row + 1, entities=entities, redacted="".join(parts) + text[ends[-1] :])

    def thresholds(self, probability: float) -> dict[str, float] | None:
        return dict.fromkeys(self.labels, probability)

    def _found(self, example: Example, logits: np.ndarray, thresholds: Thresholds) -> list[tuple[Span, float]]:
        """A threshold is the chance of being in any entity at which a word is as likely to be given a label as not."""
        if not len(logits) or not np.isfinite(logits).all():
            return []
        chances, offsets = log_softmax(logits), example.offsets
        begins, labelled = chances[:, 1::2], np.logaddexp(chances[:, 1::2], chances[:, 2::2])
        outside = chances[:, 0]
        if thresholds:
            least = np.clip(min(thresholds.values()), 1e-12, 1 - 1e-12)
            outside = outside + np.log(least / (1 - least)) + labelled.max(1) - np.logaddexp.reduce(labelled, axis=1)
        labels, found = _likeliest(outside, labelled, begins), []
        # A model that was trained under noise tells B from I badly, so only a sure B parts two neighbours.
        sure = (begins - labelled)[np.arange(len(labels)), labels] > np.log(SURE_BEGINNING)
        edges = np.flatnonzero(sure | (np.diff(labels, prepend=-2) != 0)).tolist()
        for first, end in zip(edges, [*edges[1:], len(labels)], strict=True):
            if (label := int(labels[first])) >= 0:
                chance = float(np.exp(labelled[first:end, label]).mean())
                found.append((Span(int(offsets[first, 0]), int(offsets[end - 1, 1]), label), chance))
        return found


def _likeliest(outside: np.ndarray, labelled: np.ndarray, begins: np.ndarray) -> np.ndarray:
    """Each word's label, or -1, by Viterbi's algorithm. Only a word that begins an entity may change the label."""
    count = labelled.shape[1]
    best, before = np.append(np.full(count, -np.inf), 0.0), np.zeros((len(outside), count + 1), np.int32)
    own = np.arange(count)
    for row, none, some, first in zip(before, outside, labelled, begins, strict=True):
        kept = np.where(best[:-1] >= best[-1], own, count)
        staying, changing = best[kept] + some, best.max() + first
        row[:-1], row[-1] = np.where(staying >= changing, kept, best.argmax()), best.argmax()
        best = np.append(np.maximum(staying, changing), best.max() + none)
    path = [int(best.argmax())]
    for row in before[:0:-1]:
        path.append(int(row[path[-1]]))
    return np.where(np.array(path[::-1]) == count, -1, path[::-1])
