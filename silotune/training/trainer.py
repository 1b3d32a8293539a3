"""One round of local training."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from silotune.io.logs import trace
from silotune.privacy.plan import StepPlan
from silotune.privacy.stream import SecureStream
from silotune.training.architecture import Weights
from silotune.training.learner import Learner, Unit
from silotune.training.optimizer import Optimizer, rate_factor
from silotune.training.weights import flatten, unflatten, view

log = logging.getLogger(__name__)


class GradientSource(Protocol):
    """A `Learner`, or an audit's canaries."""

    isolated: bool

    def unit_gradients(
        self, flat: torch.Tensor, units: Sequence[Unit]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]: ...

    def use_less_memory(self) -> bool: ...


def train(
    learner: Learner,
    weights: Weights,
    units: Sequence[Unit],
    plan: StepPlan,
    round_: int,
    labels: Sequence[str],
    on_step: Callable[[], None] = lambda: None,
) -> Weights:
    """Take the plan's steps from `weights`, and return the change. `labels` are those that the site supervises.

    The data reaches the result only through `plan.add_noise`.
    """
    recipe, architecture = learner.recipe, learner.architecture
    training, defences = recipe.training, recipe.defences
    start = learner.objective.enter(flatten(architecture, weights).to(learner.backbone.device))
    scales = scale_vector(learner, labels)
    rates = torch.full_like(start, training.learning_rate)
    for slot in architecture.slots:
        if slot.kind == "head":
            rates[slot.span] = training.head_learning_rate
    optimizer = Optimizer(training, rates * (scales > 0), scales * plan.noise_deviation)

    flat = start.clone()
    for step in range(plan.steps):
        gradient = released_gradient(learner, flat, units, plan).mul_(scales)
        if defences.gradient_clip:
            gradient.mul_((defences.gradient_clip / gradient.norm()).clamp(max=1.0))
        if training.proximal_mu:
            gradient.add_(flat - start, alpha=training.proximal_mu)
        overall_step = (round_ - 1) * training.local_steps + step
        optimizer.step(flat, gradient, rate_factor(training, overall_step, recipe.rounds * training.local_steps))
        on_step()
    change = learner.objective.leave(flat - start)
    if defences.weight_noise:
        change.add_(
            SecureStream().normal(len(change), change.device).float() * (scales > 0), alpha=defences.weight_noise
        )
    return unflatten(architecture, change)


def released_gradient(
    source: GradientSource, flat: torch.Tensor, units: Sequence[Unit], plan: StepPlan
) -> torch.Tensor:
    """One step of the plan: sample, clip, sum and add noise."""
    plan.prepare(flat)
    return plan.add_noise(batch_total(source, flat, plan.sample(units), plan))


def batch_total(learner: GradientSource, flat: torch.Tensor, sample: Sequence[Unit], plan: StepPlan) -> torch.Tensor:
    """The sum over a sample."""
    if learner.isolated:
        return _isolated_total(learner, flat, sample, plan)
    while True:
        try:
            return _total(learner, flat, sample, plan)
        except torch.OutOfMemoryError:
            if not learner.use_less_memory():
                raise
        # The same sample is redone. Drawing again would favour short rows, which the accounting does not cover.
        torch.cuda.empty_cache()


def _isolated_total(
    learner: GradientSource, flat: torch.Tensor, sample: Sequence[Unit], plan: StepPlan
) -> torch.Tensor:
    """Here not even an error ties one unit to the rest: a failed reply would say that the unit was sampled.

    After an error each half is done again. That changes no unit's gradient, which is the same in any company.
    """
    try:
        return _total(learner, flat, sample, plan)
    except Exception as error:
        if len(sample) <= 1:
            log.error("A unit's gradient could not be computed, and counts as zero: %s", trace(error))
            return plan.zeros(flat)
    middle = len(sample) // 2
    return _isolated_total(learner, flat, sample[:middle], plan) + _isolated_total(learner, flat, sample[middle:], plan)


def _total(learner: GradientSource, flat: torch.Tensor, sample: Sequence[Unit], plan: StepPlan) -> torch.Tensor:
    total = plan.zeros(flat)
    for gradients, class_weights in learner.unit_gradients(flat, sample):
        total += plan.clip_and_sum(gradients, class_weights)
    return total


def scale_vector(learner: Learner, labels: Sequence[str]) -> torch.Tensor:
    """Every weight's noise scale, which is zero in the head rows of labels that the site does not supervise."""
    scales, held = torch.empty(learner.architecture.size), {*labels}
    foreign = [row for row, label in enumerate(learner.recipe.outputs) if label not in held]
    for slot in learner.architecture.slots:
        scales[slot.span] = learner.scales[slot.name]
        if slot.kind == "head":
            view(scales, slot)[foreign] = 0.0
    return scales.to(learner.backbone.device)
