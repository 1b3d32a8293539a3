"""A backbone with a task: per-unit gradients for any batch, in memory that does not grow with the batch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch

from silotune.data.record import Example
from silotune.schema.spec import Recipe
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.classifier import Classifier
from silotune.training.hardware import to_device
from silotune.training.language import LanguageModel
from silotune.training.lora import RowGradients

Unit = Sequence[Example]

_GRADIENT_BYTES = {"cpu": 2**28, "cuda": 2**32}


class Learner:
    """Rows that share a pass never mix, but the pass's shape decides how each row's products are rounded. That is
    harmless under ordinary weights. A server can send weights that blow rounding up into different gradients, and
    then one unit moves the sum by many clipping norms. With `isolated`, every row has a pass of its own."""

    def __init__(
        self,
        backbone: Backbone,
        recipe: Recipe,
        cache: FrozenCache | None = None,
        isolated: bool = False,
        trains_a: bool = True,
    ) -> None:
        self.backbone, self.recipe, self.cache, self.isolated = backbone, recipe, cache, isolated
        self.architecture = backbone.architecture
        self.objective = LanguageModel(backbone) if recipe.task == "generation" else Classifier(backbone, recipe)
        self.scales = {
            slot.name: self.architecture.scale(slot, recipe.privacy.scales) if trains_a or slot.kind != "a" else 0.0
            for slot in self.architecture.slots
        }
        """A tensor whose scale is zero is not trained: it takes none of the clipping norm, and gets no noise."""

    def unit_gradients(self, flat: torch.Tensor, units: Sequence[Unit]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield [units, weights] matrices in which every unit appears exactly once, with the units' class weights.

        A unit's gradient is that of its rows' mean loss, divided by each tensor's noise scale. A matrix is valid
        until the next one is asked for.
        """
        backbone, size = self.backbone, self.architecture.size
        # Rows of equal length share their matrix products. A unit's rows stay together, so that at most one unit is
        # unfinished at the end of a micro-batch.
        units = sorted(units, key=lambda unit: max(len(example.ids) for example in unit), reverse=True)
        rows = [example for unit in units for example in unit]
        owners = [index for index, unit in enumerate(units) for _ in unit]
        ends = list(accumulate(len(unit) for unit in units))
        totals = [sum(map(self.objective.weight, unit)) for unit in units]
        shares = [self.objective.weight(example) / totals[owner] for example, owner in zip(rows, owners, strict=True)]
        means = torch.tensor([total / len(unit) for total, unit in zip(totals, units, strict=True)])
        means = to_device(means, backbone.device)

        most_rows = 1 if self.isolated else max(1, _GRADIENT_BYTES[backbone.device.type] // (4 * size))
        spans = list(backbone.spans(rows, most_rows))
        buffer = flat.new_empty(max((span.stop - span.start for span in spans), default=0), size)
        factors = {name: 1 / scale if scale else 0.0 for name, scale in self.scales.items()}
        unfinished = None
        with backbone.adapted(flat):
            for span in spans:
                batch = backbone.batch(rows[span])
                backbone.board.gradients = into = RowGradients(buffer[: len(batch)], batch.runs, factors)
                self.objective.backward(flat, batch, shares[span], into, self.cache)
                gradients = into.finish(self.architecture.slots)

                first, last = owners[span.start], owners[span.stop - 1]
                if last - first + 1 < len(batch):
                    index = batch.tensor(owners[span]) - first
                    gradients = gradients.new_zeros(last - first + 1, size).index_add_(0, index, gradients)
                if unfinished is not None:
                    gradients[0] += unfinished
                unfinished = gradients[-1].clone() if ends[last] > span.stop else None
                if done := len(gradients) - (unfinished is not None):
                    yield gradients[:done], means[first : first + done]


def group_units(examples: Sequence[Example]) -> list[list[Example]]:
    units: dict[str, list[Example]] = {}
    for example in examples:
        units.setdefault(example.record.unit, []).append(example)
    return list(units.values())
