"""What a classifier's head reads. It stays the same for as long as the adapters do, and so is computed once."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import islice

import torch

from silotune.data.record import Example
from silotune.io.logs import trace
from silotune.training.architecture import Weights
from silotune.training.learner import Learner
from silotune.training.packing import spans
from silotune.training.weights import digest_of, flatten, has_adapters

log = logging.getLogger(__name__)

_AT_ONCE = 2**15


class Features:
    def __init__(self, learner: Learner, weights: Weights) -> None:
        self._learner, architecture = learner, learner.architecture
        self._flat = flatten(architecture, weights) if has_adapters(architecture, weights) else None
        below = {name: value for name, value in weights.items() if name not in architecture.head_tensors}
        self._cache = learner.cache and learner.cache.features("" if self._flat is None else digest_of(below))
        if architecture.head_only and not architecture.traits.pools:
            # The frozen layers' cache holds the same, and a vector for every token is too much to hold twice.
            self._cache = None

    def each(self, examples: Iterable[Example]) -> Iterator[tuple[Example, torch.Tensor]]:
        """Each text with the features of all its windows. A few texts are in memory at a time."""
        texts, backbone = list(examples), self._learner.backbone
        sizes = [sum(map(backbone.positions, text.windows)) for text in texts]
        for span in spans(sizes, _AT_ONCE, _AT_ONCE, padded=False):
            found = iter(self.of([window for text in texts[span] for window in text.windows]))
            yield from ((text, torch.cat(list(islice(found, len(text.windows))))) for text in texts[span])

    def of(self, examples: Sequence[Example]) -> list[torch.Tensor]:
        """One [positions, features] tensor on the CPU for each row. Under isolation, a row that fails gives NaN."""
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
                features = backbone.forward(batch, learner.cache).cpu()
                yield from backbone.rows(batch, features.float() if learner.architecture.traits.pools else features)
            except Exception as error:
                if learner.isolated and len(batch) > 1:
                    yield from (value for example in batch.examples for value in self._computed([example]))
                elif learner.isolated:
                    log.error("A row's features could not be computed, and it counts as zero: %s", trace(error))
                    yield torch.full(
                        (backbone.positions(batch.examples[0]), learner.architecture.head_inputs), torch.nan
                    )
                elif isinstance(error, torch.OutOfMemoryError) and learner.use_less_memory():
                    yield from self._computed(examples[span])
                else:
                    raise
