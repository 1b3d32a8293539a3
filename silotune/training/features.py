"""What a classifier's head reads. It stays the same for as long as the adapters do, and so is computed once."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch

from silotune.data.record import Example
from silotune.io.logs import trace
from silotune.training.architecture import Weights
from silotune.training.learner import Learner
from silotune.training.weights import digest_of, flatten, has_adapters

log = logging.getLogger(__name__)


class Features:
    def __init__(self, learner: Learner, weights: Weights) -> None:
        self._learner, architecture = learner, learner.architecture
        self._flat = flatten(architecture, weights) if has_adapters(architecture, weights) else None
        below = {name: value for name, value in weights.items() if name not in architecture.head_tensors}
        self._cache = learner.cache and learner.cache.features("" if self._flat is None else digest_of(below))

    def of(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """One [1, features] tensor on the CPU for each row. Under isolation, a row that fails gives NaN."""
        cache = self._cache
        found = {example: value for example in examples if cache and (value := cache.get(example)) is not None}
        if missing := sorted((each for each in examples if each not in found), key=lambda each: -len(each.ids)):
            with torch.no_grad(), nullcontext() if self._flat is None else self._learner.backbone.adapted(self._flat):
                found.update(zip(missing, self._computed(missing), strict=True))
        for example in missing:
            if cache and found[example].isfinite().all():
                cache.put(example, found[example])
        return [found[example] for example in examples]

    def _computed(self, examples: Sequence[Example]) -> Iterator[torch.Tensor]:
        learner, backbone = self._learner, self._learner.backbone
        for span, batch in backbone.frozen.ahead(backbone.batches(examples, learner.isolated), learner.cache):
            try:
                yield from backbone.forward(batch, learner.cache).float().cpu().split(1)
            except Exception as error:
                if learner.isolated and len(batch) > 1:
                    yield from (value for example in batch.examples for value in self._computed([example]))
                elif learner.isolated:
                    log.error("A row's features could not be computed, and it counts as zero: %s", trace(error))
                    yield torch.full((1, backbone.probe_features.shape[1]), torch.nan)
                elif isinstance(error, torch.OutOfMemoryError) and learner.use_less_memory():
                    yield from self._computed(examples[span])
                else:
                    raise
