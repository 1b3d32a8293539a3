"""A step on public rows of the greatest size, so that no budget is spent at a site that cannot compute a gradient.

Once it is charged, a unit that fails counts as zero in silence. If all did, the run would complete on pure noise.
"""

import logging
from copy import copy
from weakref import WeakKeyDictionary

import torch

from silotune.errors import RefusalError
from silotune.io.logs import trace
from silotune.privacy.clipping import clipped_sum
from silotune.training.backbone import Backbone
from silotune.training.isolation import public_row
from silotune.training.learner import Learner
from silotune.training.weights import flatten, initial_weights

log = logging.getLogger(__name__)

_passed: WeakKeyDictionary[Backbone, set[tuple[int, bool]]] = WeakKeyDictionary()


def try_public_rows(learner: Learner, *, again: bool = False) -> None:
    """Refuses if they fail. Neither that nor whether they are run depends on the site's data."""
    longest = learner.architecture.longest_row(learner.recipe.training)
    passed = _passed.setdefault(learner.backbone, set())
    try:
        learner.backbone.read_from_disk()
    except Exception as error:
        log.error("The streamed layers cannot be read: %s", trace(error))
        raise RefusalError("trial", "This site can no longer read its copy of the model. It must restore it.") from None
    if (longest, learner.isolated) in passed and not again:
        return
    while True:
        try:
            finite = _gradient_is_finite(learner, longest)
            break
        except Exception as error:
            log.error("A step on public rows failed: %s", trace(error))
            if not _is_out_of_memory(error):
                raise RefusalError(
                    "trial", "The model fails on public rows at this site. The site's log says where."
                ) from None
            if not (learner.backbone.drop_largest_shape() if learner.isolated else learner.use_less_memory()):
                raise RefusalError(
                    "memory",
                    f"Rows of {longest:,} tokens do not fit in this site's memory. Lower `training.max_length` or "
                    "`lora.layers`, or have the site free its GPU or set `checkpointing`, `quantize` or a lower "
                    "`micro_batch_tokens` under [compute].",
                ) from None
    if not finite:
        raise RefusalError(
            "trial",
            "The model's gradients on public rows are not finite at this site. Have the site check its copy of the "
            'model, or set precision = "fp32" under [compute].',
        )
    passed.add((longest, learner.isolated))


def _gradient_is_finite(learner: Learner, longest: int) -> bool:
    backbone, architecture, uncached = learner.backbone, learner.architecture, copy(learner)
    uncached.cache = None
    largest = max(backbone.shapes.sizes, default=0) if learner.isolated else 0
    slots = backbone.shapes.slots if largest else 0
    # A pass with the longest rows, and one with the most tokens and the most rows.
    longest_rows = [public_row(backbone, longest)] * max(1, largest // longest)
    most_rows = [public_row(backbone, min(longest, largest // slots))] * slots if slots else []
    flat = learner.objective.enter(flatten(architecture, initial_weights(architecture, 0)).to(backbone.device))
    finite = True
    for rows in filter(None, (longest_rows, most_rows)):
        for gradients, weights in uncached.unit_gradients(flat, [rows]):
            finite &= bool(gradients.isfinite().all())
            clipped_sum(gradients, 1.0, weights)
    return finite


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's allocator for the CPU raises a plain error."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
