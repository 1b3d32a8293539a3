"""The one sum that a site makes in a round of each stage. Every unit gives one vector, which the plan clips once."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from silotune.data.record import Example
from silotune.io.logs import trace
from silotune.privacy.plan import Plan
from silotune.schema.settings import Stage
from silotune.schema.spec import JobSpec, Recipe
from silotune.training.architecture import Architecture, Slot, Weights
from silotune.training.calibration import row_norm, statistic, statistic_shape
from silotune.training.classifier import ADAPTERS, Classifier
from silotune.training.features import Features
from silotune.training.head_basis import Centre
from silotune.training.isolation import public_row
from silotune.training.learner import Learner, Unit
from silotune.training.projection import projecting
from silotune.training.trainer import batch_total
from silotune.training.weights import flatten

log = logging.getLogger(__name__)

CENTRE = "centre"
"""The tensor of a request that holds the released `Centre`. A request without it is also answered with the `origin`."""
RESPONSE = "response"
COUNTING = 0.5
"""The last coordinate of a row's vector in the centre's round, before the vector is scaled to length 1."""

HEAD_WEIGHT = 0.2**0.5
"""In the adapters' stage, the head takes a fifth of a typical unit's squared norm."""

_ADAPTER_WEIGHT, _A_WEIGHT = 0.8**0.5, 0.3
# With two classes, clipping most gradients would give the units that are right as much say as those that are wrong.
_OF_TWO_CLASSES = 0.25
_CLIP_NORM, _FOR_TOKENS = 0.5, 0.3
_NUMBERS_AT_ONCE = 2**20
_BLOCK = 192
"""Rows in one call of the head's arithmetic. Every common tile size divides it."""

_COUNTS_AS_ZERO = "A unit's vector could not be computed, and counts as zero: %s"

_isolating: dict[tuple[Architecture, int], bool] = {}

Factors = Callable[[torch.Tensor, Sequence[Example]], tuple[torch.Tensor, torch.Tensor]]
"""From some rows' features, the two factors whose outer product is each row's vector."""


def clip_norm(recipe: Recipe, stage: Stage) -> float:
    if stage in ("centre", "calibration"):
        return 1.0
    own = "clip_norm" in recipe.privacy.model_fields_set or recipe.traits.generates
    return recipe.privacy.clip_norm if own else _FOR_TOKENS if recipe.traits.per_token else _CLIP_NORM


def has_two_classes(recipe: Recipe) -> bool:
    """Whether each row of a head that is trained from nothing tells two classes apart."""
    return recipe.is_yes_or_no and not recipe.label_words


def origin(learner: Learner) -> Weights:
    """What the server needs to know of the model, which it never loads. It comes from built-in text alone."""
    centre = Centre.of(learner.backbone.probe_features)
    response = Classifier(learner.backbone, learner.recipe, centre).response or 0.0
    return {CENTRE: centre.to_array(), RESPONSE: np.array([response], np.float32)}


def origin_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    return {CENTRE: (3, architecture.head_inputs), RESPONSE: (1,)}


def trained_slots(architecture: Architecture, spec: JobSpec, stage: Stage) -> list[Slot]:
    """The tensors that a stage's sum holds, in order."""
    kinds = {"head": ("head",), "adapters": ("a", "b", "head") if spec.trains_a else ("b", "head")}
    return [slot for slot in architecture.slots if slot.kind in kinds.get(stage, ())]


def label_of_coordinates(architecture: Architecture, spec: JobSpec, stage: Stage) -> torch.Tensor:
    """For each coordinate of a stage's sum, the label whose head row it is in, or -1."""
    if stage == "centre":
        return torch.full((architecture.head_inputs + 1,), -1)
    if stage == "calibration":
        return torch.full((math.prod(statistic_shape(spec)),), -1)
    parts = []
    for slot in trained_slots(architecture, spec, stage):
        size = slot.span.stop - slot.span.start
        parts.append(torch.arange(size) // (size // slot.shape[0]) if slot.kind == "head" else torch.full((size,), -1))
    return torch.cat(parts)


def supervised(architecture: Architecture, spec: JobSpec, stage: Stage, labels: Sequence[str]) -> torch.Tensor:
    """True at each coordinate of a stage's sum, but for the head rows of labels that are not among these."""
    held = {*labels}
    rows = torch.tensor([*(label in held for label in spec.outputs), True])
    return rows[label_of_coordinates(architecture, spec, stage)]


def stage_total(
    learner: Learner, spec: JobSpec, stage: Stage, weights: Weights, units: Sequence[Unit], plan: Plan
) -> torch.Tensor:
    """The clipped sum over a fresh sample, in float64 on the CPU. Gradients are in the learner's basis."""
    architecture, sample = learner.architecture, plan.sample(units)
    flat = learner.objective.enter(flatten(architecture, weights))
    if stage == "adapters":
        if architecture.head and not spec.has_own_optimizer(stage):
            learner = _balanced(learner)
        with projecting(learner.backbone, weights) if spec.projects else nullcontext():
            total = batch_total(learner, flat.to(learner.backbone.device), sample, plan).cpu()
        return torch.cat([total[slot.span] for slot in trained_slots(architecture, spec, stage)])
    classifier, features = learner.objective, Features(learner, weights)
    assert isinstance(classifier, Classifier)
    public, matrix = Centre.of(learner.backbone.probe_features), classifier.basis.matrix(flat).double()

    def direction(rows: torch.Tensor, _: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """The ratio of the sum's parts is the mean. Unlike clipping, that holds however far from the origin it is."""
        vectors = normalize(pad((rows - public.mean) / public.spread, (0, 1), value=COUNTING))
        return rows.new_ones(len(rows), 1), vectors

    def calibrating(rows: torch.Tensor, example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        found = statistic(spec, classifier.text_logits(flat, rows).numpy(), [example.record]) / row_norm(spec)
        return rows.new_ones(1, 1), torch.from_numpy(found).view(1, -1)

    def centring(rows: torch.Tensor, example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        ones, vectors = direction(rows, [example])
        return ones / len(rows), vectors

    shape = matrix.shape if stage == "head" else (1, len(label_of_coordinates(architecture, spec, stage)))
    if stage == "calibration" or not spec.cuts_texts:
        of_a_text = {"centre": centring, "calibration": calibrating}.get(stage)
        total = _sum_by_unit(
            learner,
            features,
            sample,
            plan,
            of_a_text or partial(classifier.text_gradient, matrix),
            shape,
            weighted=stage != "calibration",
        )
    else:
        factors: Factors = direction if stage == "centre" else partial(classifier.head_gradient, matrix)
        if learner.isolated:
            # The server chooses the head and the centre, and could make either magnify a batch's rounding.
            shared = learner.backbone.shapes.sizes and _blocks_isolate(learner, direction, matrix.shape)
            factors = partial(_in_blocks, factors, _BLOCK if shared else 1)
        total = _sum_of_products(learner, features, sample, plan, factors, shape)
    return (
        torch.cat([part.flatten() for part in total.split(architecture.head_inputs, dim=1)])
        if stage == "head"
        else total[0]
    )


def _sum_by_unit(
    learner: Learner,
    features: Features,
    sample: Sequence[Unit],
    plan: Plan,
    factors: Callable[[torch.Tensor, Example], tuple[torch.Tensor, torch.Tensor]],
    shape: Sequence[int],
    *,
    weighted: bool,
) -> torch.Tensor:
    """For texts of any number of positions. Each unit's vector is formed, in calls that see no other unit."""
    total, texts = torch.zeros(math.prod(shape), dtype=torch.float64), features.each(chain.from_iterable(sample))
    for unit in sample:
        own = list(islice(texts, len(unit)))
        shares, weight = learner.shares([unit]) if weighted else ([1 / len(unit)] * len(unit), [1.0])
        try:
            vector = torch.zeros(*shape, dtype=torch.float64)
            for (example, rows), share in zip(own, shares, strict=True):
                left, right = factors(rows.double(), example)
                vector.addmm_(left.T, right, alpha=share)
            total += plan.clip_and_sum(vector.float().view(1, -1), torch.tensor(weight))
        except Exception as error:
            if not learner.isolated:
                raise
            log.error(_COUNTS_AS_ZERO, trace(error))
    return total.view(*shape)


def _in_blocks(
    factors: Factors, block: int, features: torch.Tensor, rows: Sequence[Example]
) -> tuple[torch.Tensor, torch.Tensor]:
    """In calls of one shape. The last one is filled up."""
    free = -len(rows) % block
    blocks, filled = pad(features, (0, 0, 0, free)).split(block), [*rows, *[rows[0]] * free]
    pairs = [factors(each.clone(), filled[at * block : (at + 1) * block]) for at, each in enumerate(blocks)]
    left, right = (torch.cat(side)[: len(rows)] for side in zip(*pairs, strict=True))
    return left, right


def _blocks_isolate(learner: Learner, direction: Factors, shape: Sequence[int]) -> bool:
    """Whether a row's factors are the same at every place in a block, on public inputs. In float64 nothing is hidden.

    The head's basis is a public one with a shrunk direction, so that it takes every step that the server's can.
    """
    architecture, backbone = learner.architecture, learner.backbone
    key = architecture, torch.get_num_threads()
    if key not in _isolating:
        public, generator = Centre.of(backbone.probe_features), torch.Generator().manual_seed(0)
        plain = Classifier(backbone, learner.recipe, replace(public, direction=0.9 * normalize(public.mean, dim=0)))
        inputs = torch.randn(_BLOCK, len(public.mean), dtype=torch.float64, generator=generator)
        matrix = torch.randn(shape, dtype=torch.float64, generator=generator)
        features = public.mean + public.spread * normalize(inputs)
        rows = [public_row(backbone, 1)] * _BLOCK
        _isolating[key] = all(
            torch.equal(moved, still.roll(shift, 0))
            for factors in (direction, partial(plain.head_gradient, matrix))
            for shift in (1, _BLOCK // 2 + 1)
            for still, moved in zip(factors(features, rows), factors(features.roll(shift, 0), rows), strict=True)
        )
        if not _isolating[key]:
            log.warning(
                "The head takes its rows one at a time, since this device rounds a row by its place in a block."
            )
    return _isolating[key]


def _balanced(learner: Learner) -> Learner:
    """The same learner, with the clipping norm divided between its tensors as the adapters' steps expect."""
    b = _ADAPTER_WEIGHT / ADAPTERS * (_OF_TWO_CLASSES if has_two_classes(learner.recipe) else 1.0)
    weights, balanced = {"head": HEAD_WEIGHT, "b": b, "a": _A_WEIGHT * b}, copy(learner)
    balanced.scales = {slot.name: learner.scales[slot.name] / weights[slot.kind] for slot in learner.architecture.slots}
    return balanced


def _sum_of_products(
    learner: Learner, features: Features, sample: Sequence[Unit], plan: Plan, factors: Factors, shape: Sequence[int]
) -> torch.Tensor:
    def sum_over(units: Sequence[Unit]) -> torch.Tensor:
        rows = [example for unit in units for example in unit]
        left, right = factors(torch.cat(features.of(rows)).double(), rows)
        shares, class_weights = (torch.tensor(each, dtype=torch.float64) for each in learner.shares(units))
        left, right = (side.unflatten(0, (len(units), -1)) for side in (left * shares[:, None], right))
        return plan.clip_and_sum_products(left, right, class_weights)

    def guarded(units: Sequence[Unit]) -> torch.Tensor | float:
        """A failed reply would tell of the unit that caused it."""
        try:
            return sum_over(units)
        except Exception as error:
            if len(units) == 1:
                log.error(_COUNTS_AS_ZERO, trace(error))
                return 0.0
        return sum(guarded([unit]) for unit in units)

    total = torch.zeros(*shape, dtype=torch.float64)
    for length, group in groupby(sorted(sample, key=len), key=len):
        alike, block = list(group), max(1, _NUMBERS_AT_ONCE // (length * (length + sum(shape))))
        for start in range(0, len(alike), block):
            total += (guarded if learner.isolated else sum_over)(alike[start : start + block])
    return total
