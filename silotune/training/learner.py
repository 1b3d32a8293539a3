"""A backbone with a task: per-unit gradients for any batch, in memory that does not grow with the batch."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, chain, pairwise

import torch

from silotune.data.goldfish import with_fewer_targets
from silotune.data.record import Example
from silotune.schema.spec import Recipe
from silotune.training.backbone import Backbone
from silotune.training.cache import FrozenCache
from silotune.training.classifier import Classifier, Share
from silotune.training.hardware import most_gradients, to_device
from silotune.training.head_basis import Centre
from silotune.training.language import LanguageModel
from silotune.training.lora import RowGradients
from silotune.training.neftune import noisy_embeddings
from silotune.training.packing import MicroBatch
from silotune.training.tagger import Tagger

log = logging.getLogger(__name__)

Unit = Sequence[Example]


class Learner:
    """Rows that share a pass never mix, but the pass's shape decides how each row's products are rounded. That is
    harmless under ordinary weights. A server can send weights that blow rounding up into different gradients, and
    then one unit moves the sum by many clipping norms. With `isolated`, a row's bits follow from that row alone."""

    def __init__(
        self,
        backbone: Backbone,
        recipe: Recipe,
        cache: FrozenCache | None = None,
        isolated: bool = False,
        trains_a: bool = True,
        centre: Centre | None = None,
    ) -> None:
        self.backbone, self.recipe, self.cache, self.isolated = backbone, recipe, cache, isolated
        self.architecture = backbone.architecture
        head = Tagger if recipe.traits.per_token else Classifier
        self.objective = LanguageModel(backbone) if recipe.traits.generates else head(backbone, recipe, centre)
        self.scales = {
            slot.name: self.architecture.scale(slot, recipe.privacy.scales) if trains_a or slot.kind != "a" else 0.0
            for slot in self.architecture.slots
        }
        """A tensor whose scale is zero is not trained: it takes none of the clipping norm, and gets no noise."""

    def unit_gradients(self, flat: torch.Tensor, units: Sequence[Unit]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield [units, weights] matrices in which every unit appears exactly once, with the units' class weights.

        A unit's gradient is that of its rows' mean loss, divided by each tensor's noise scale. A matrix is valid
        until the next one is asked for. Full fine-tuning, which no plan may clip, yields one row for all the units.
        """
        backbone, size = self.backbone, self.architecture.size
        units = self._taught(units)
        # A unit's rows stay together, so that at most one unit is unfinished at the end of a micro-batch.
        if not self.isolated:
            # Rows of equal length share their matrix products.
            units = sorted(units, key=lambda unit: max(len(example.ids) for example in unit), reverse=True)
        rows = [window for unit in units for example in unit for window in example.windows]
        owners = [index for index, unit in enumerate(units) for example in unit for _ in example.windows]
        ends = list(accumulate(sum(len(example.windows) for example in unit) for unit in units))
        shares, class_weights = self._window_shares(flat, units)
        factors = {name: 1 / scale if scale else 0.0 for name, scale in self.scales.items()}
        if backbone.own:
            weighted = [share * class_weights[owner] for share, owner in zip(shares, owners, strict=True)]
            yield self._whole_gradient(flat, rows, weighted, factors), flat.new_ones(1)
            return

        means = to_device(torch.tensor(class_weights), backbone.device)
        batches = deque(backbone.batches(rows, self.isolated, most_gradients(backbone.device, size)))
        buffer = flat.new_empty(max((len(batch) for _, batch in batches), default=0), size)
        unfinished, in_turn = None, (batches.popleft() for _ in range(len(batches)))
        with backbone.adapted(flat):
            for span, batch in backbone.frozen.ahead(in_turn, self.cache):
                backbone.context.gradients = into = RowGradients(buffer[: len(batch)], batch, factors)
                self._backward(flat, batch, shares[span], into)
                gradients = into.finish(self.architecture.slots)
                if unfinished is not None:
                    gradients[0] += unfinished
                first, last = owners[span.start], owners[span.stop - 1]
                # In the unit's own order, so that its sum is rounded alike wherever the passes end.
                for row, (before, owner) in enumerate(pairwise(owners[span]), 1):
                    if owner == before:
                        gradients[owner - first] += gradients[row]
                    elif owner - first < row:
                        gradients[owner - first] = gradients[row]
                unfinished = gradients[last - first].clone() if ends[last] > span.stop else None
                if done := last - first + (unfinished is None):
                    yield gradients[:done], means[first : first + done]

    def stream(self, examples: Sequence[Example]) -> None:
        """Where layers are streamed, cache these rows together, so that later passes need not read the model."""
        if self.backbone.streamed and self.cache:
            self.backbone.frozen.fill([each for text in examples for each in text.windows], self.isolated, self.cache)

    def shares(self, units: Sequence[Unit]) -> tuple[list[float], list[float]]:
        """Each row's share of its unit's loss, and each unit's class weight."""
        weights = [[self.objective.weight(example) for example in unit] for unit in units]
        return [each / sum(unit) for unit in weights for each in unit], [sum(unit) / len(unit) for unit in weights]

    def use_less_memory(self) -> bool:
        """False if there is no less to use."""
        backbone = self.backbone
        if backbone.max_tokens == 1:
            return False
        backbone.max_tokens //= 2
        log.warning("Out of memory; trying again with %d tokens in a micro-batch.", backbone.max_tokens)
        return True

    def _window_shares(self, flat: torch.Tensor, units: Sequence[Unit]) -> tuple[list[Share], list[float]]:
        backbone, (shares, class_weights) = self.backbone, self.shares(units)

        def features(example: Example) -> torch.Tensor:
            batches = backbone.frozen.ahead(backbone.batches(example.windows, self.isolated), self.cache)
            return torch.cat([backbone.forward(batch, self.cache).float() for _, batch in batches])

        texts = zip((example for unit in units for example in unit), shares, strict=True)
        long = any(example.more for unit in units for example in unit)
        with torch.no_grad(), backbone.adapted(flat) if long else nullcontext():
            each = [self.objective.window_shares(flat, text, share, partial(features, text)) for text, share in texts]
        return list(chain.from_iterable(each)), class_weights

    def _taught(self, units: Sequence[Unit]) -> Sequence[Unit]:
        """A row of which Goldfish leaves nothing counts as zero."""
        defences = self.recipe.defences
        if not defences.goldfish:
            return units
        thinned = (
            [with_fewer_targets(e, defences.goldfish, defences.goldfish_context) for e in unit] for unit in units
        )
        return [rows for unit in thinned if (rows := [example for example in unit if example.targets])]

    def _backward(self, flat: torch.Tensor, batch: MicroBatch, shares: list[Share], into: RowGradients) -> None:
        alpha = self.recipe.defences.neftune
        with noisy_embeddings(self.backbone.model, batch, alpha):
            self.objective.backward(flat, batch, shares, into, None if alpha else self.cache)

    def _whole_gradient(
        self, flat: torch.Tensor, rows: list[Example], shares: list[Share], factors: dict[str, float]
    ) -> torch.Tensor:
        backbone, into = self.backbone, RowGradients(flat.new_zeros(1, len(flat)), None, factors)
        assert backbone.own is not None
        with backbone.adapted(flat), backbone.own.adding_gradients_to(into.matrix[0]), backbone.mixed_precision():
            for span, batch in backbone.batches(rows):
                self._backward(flat, batch, shares[span], into)
        return into.matrix


def group_units(examples: Sequence[Example]) -> list[list[Example]]:
    units: dict[str, list[Example]] = {}
    for example in examples:
        units.setdefault(example.record.unit, []).append(example)
    return list(units.values())
