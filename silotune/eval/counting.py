"""The statistics of `silotune stats`: each unit's vector, and the estimates from a noisy sum of them.

A row's vector says whether it is usable, which labels it has and how long it is. A unit adds the mean of its rows'.
The plan clips that, so the guarantee does not rest on the bound here being right.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch

from silotune.data.record import Record
from silotune.privacy.plan import Plan
from silotune.schema.spec import Recipe
from silotune.schema.stats import Counts, Noisy

LENGTHS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
MOST_LABELS = 8
"""A row with more labels counts for less in each."""

_BANDS, _NUMBERS_AT_ONCE, _Z = 10, 2**22, 1.959964


def label_names(recipe: Recipe) -> list[str]:
    if recipe.range:
        edges = np.linspace(recipe.range[0], recipe.range[1], _BANDS + 1)
        return [f"{low:.10g} to {high:.10g}" for low, high in pairwise(edges)]
    return recipe.labels


def size(recipe: Recipe) -> int:
    return 2 + len(label_names(recipe)) + len(LENGTHS) + 1


def unit_norm(recipe: Recipe) -> float:
    return math.sqrt(2 + _most_labels(recipe))


def clipped_total(
    recipe: Recipe, records: Iterable[Record], unusable: Iterable[str], tokens: Callable[[Record], int], plan: Plan
) -> torch.Tensor:
    """`unusable` holds the unit of each row that is no record."""
    rows = defaultdict[str, list[Record | None]](list)
    for record in records:
        rows[record.unit].append(record)
    for owner in unusable:
        rows[owner].append(None)
    units, width = plan.sample(list(rows.values())), size(recipe)
    total, step = torch.zeros(width, dtype=torch.float64), max(1, _NUMBERS_AT_ONCE // width)
    for start in range(0, len(units), step):
        vectors = np.zeros((len(units[start : start + step]), width), np.float32)
        for vector, unit in zip(vectors, units[start : start + step], strict=True):
            for row in unit:
                places, values = _entries(recipe, row, tokens, width)
                vector[places] += np.array(values) / len(unit)
        total += plan.clip_and_sum(torch.from_numpy(vectors), torch.ones(len(vectors)))
    return total


def estimates(recipe: Recipe, total: np.ndarray, deviation: float, held: Collection[str]) -> Counts:
    """From a sum with noise of this deviation in each entry. `held` are the labels that its sites supervise."""
    margin, names = _Z * deviation, label_names(recipe)
    usable, unusable, *rest = (Noisy(value=each, low=each - margin, high=each + margin) for each in total.tolist())
    labels = dict(zip(names, rest, strict=False))
    bands = [f"up to {most:,}" for most in LENGTHS] + [f"over {LENGTHS[-1]:,}"]
    return Counts(
        usable=usable,
        unusable=unusable,
        usable_share=_share(usable.value, unusable.value, margin),
        labels={name: count for name, count in labels.items() if name in held or not recipe.traits.independent},
        lengths=dict(zip(bands, rest[len(names) :], strict=True)),
    )


def _most_labels(recipe: Recipe) -> int:
    several = recipe.traits.independent or recipe.traits.per_token
    return min(len(label_names(recipe)), MOST_LABELS if several else 1)


def _entries(
    recipe: Recipe, row: Record | None, tokens: Callable[[Record], int], width: int
) -> tuple[list[int], list[float]]:
    if row is None:
        return [1], [1.0]
    labels = _labels(recipe, row)
    weight = min(1.0, math.sqrt(_most_labels(recipe) / max(1, len(labels))))
    length = width - len(LENGTHS) - 1 + bisect_left(LENGTHS, tokens(row))
    return [0, length, *(2 + at for at in labels)], [1.0, 1.0, *[weight] * len(labels)]


def _labels(recipe: Recipe, row: Record) -> Sequence[int]:
    if recipe.range:
        low, high = recipe.range
        return [min(int(_BANDS * (min(max(row.value, low), high) - low) / (high - low)), _BANDS - 1)]
    flagged = (at for at, flag in enumerate(row.flags) if flag == 1)
    return sorted(
        {*row.codes, *flagged, *(span.label for span in row.spans), *(() if row.label is None else [row.label])}
    )


def _share(part: float, rest: float, margin: float) -> Noisy | None:
    """Fieller's interval: the shares `p` for which `(1 - p) part - p rest` is within its own noise."""
    whole = part + rest
    a, b, c = whole**2 - 2 * margin**2, margin**2 - part * whole, part**2 - margin**2
    if a <= 0 or whole <= 0:
        return None
    root = math.sqrt(max(b * b - a * c, 0.0))
    value, low, high = (min(max(each, 0.0), 1.0) for each in (part / whole, (-b - root) / a, (-b + root) / a))
    return Noisy(value=value, low=low, high=high)
