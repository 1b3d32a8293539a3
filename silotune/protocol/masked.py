"""An update as the one vector that a secure sum adds up, and the mean update from that sum."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from silotune.errors import RunError
from silotune.privacy.mechanisms.base import RELEASE
from silotune.privacy.secure_sum import WORD, Masks, decode_sum, whole_sum
from silotune.protocol.update import Update, implausible
from silotune.training.architecture import Weights

Shapes = Mapping[str, tuple[int, ...]]

_KEY = "masked"
_DO_NOT_CANCEL = "The masks of the secure sum do not cancel. Check that no site's file has changed, and resume."


def mask(update: Update, head: Collection[str], masks: Masks) -> Weights:
    """The server cannot inspect what it gets, so the site applies the server's checks itself."""
    if fault := implausible(update.change):
        raise RunError(f"The update is withheld: {fault}. The job's learning rates may be too high.")
    rows, parts = np.array(update.supervised, dtype=np.float64), []
    for name in sorted(update.change):
        value = update.change[name].astype(np.float64) * update.size
        parts.append((value.T * rows).T.ravel() if name in head else value.ravel())
    return {_KEY: masks.hide(np.concatenate([*parts, _sizes(update)]))}


def misshapen(tensors: Weights, shapes: Shapes, labels: int) -> str | None:
    length = sum(map(math.prod, shapes.values())) + 1 + labels
    fits = tensors.keys() == {_KEY} and (tensors[_KEY].shape, tensors[_KEY].dtype) == ((length,), WORD)
    return None if fits else "its masked update has the wrong shape or type"


def unmask(updates: Sequence[Update], shapes: Shapes, head: Collection[str]) -> Update:
    """A whole cohort's updates as one. The sizes are known, so they show whether the masks have cancelled."""
    total = decode_sum(update.change[_KEY] for update in updates)
    sizes = np.sum([_sizes(update) for update in updates], axis=0)
    if not np.array_equal(total[-len(sizes) :], sizes):
        raise RunError(_DO_NOT_CANCEL)
    mean, start = {}, 0
    for name in sorted(shapes):
        value = total[start : start + math.prod(shapes[name])].reshape(shapes[name])
        mean[name] = ((value.T / np.maximum(sizes[1:], 1)).T if name in head else value / sizes[0]).astype(np.float32)
        start += value.size
    if fault := implausible(mean):
        raise RunError(f"The secure sum is not usable: {fault}. Some site has sent a wrong update.")
    return Update(mean, int(sizes[0]), [bool(size) for size in sizes[1:]])


def _sizes(update: Update) -> np.ndarray:
    """The site's weight in the whole, and in each row of the head."""
    return update.size * np.array([True, *update.supervised], dtype=np.float64)


def mask_release(tensors: Weights, masks: Masks) -> Weights:
    """A round of a stage. A last word of 1 lets the server see that the masks have cancelled."""
    return tensors | {RELEASE: masks.hide_whole(np.append(tensors[RELEASE].astype(np.int64), 1))}


def unmask_releases(masked: Sequence[np.ndarray]) -> np.ndarray:
    total = whole_sum(masked)
    if total[-1] != len(masked):
        raise RunError(_DO_NOT_CANCEL)
    return total[:-1]
