"""The server's side of training in stages. Each round brings one noisy sum, and all that follows is post-processing."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from silotune.eval.calibrating import fit
from silotune.privacy import exact
from silotune.privacy.plan import GRID
from silotune.privacy.stages import adapter_shares, stage_at, stage_plans
from silotune.schema.calibration import Calibration
from silotune.schema.messages import Account, Event
from silotune.schema.run import StagePlan
from silotune.schema.settings import Stage
from silotune.schema.spec import JobSpec
from silotune.strategies.adapter_descent import AdapterDescent, adapter_share
from silotune.strategies.generation_descent import generation_step
from silotune.strategies.head_descent import AVERAGING, head_step
from silotune.strategies.noisy_sum import Contributor, MeanGradient, Strength
from silotune.training.architecture import Architecture, Weights
from silotune.training.calibration import folded, row_norm, statistic_shape
from silotune.training.head_basis import Centre, HeadBasis
from silotune.training.optimizer import Optimizer, rate_factor
from silotune.training.stage_sums import (
    CENTRE,
    COUNTING,
    RESPONSE,
    clip_norm,
    has_two_classes,
    label_of_coordinates,
    trained_slots,
)
from silotune.training.weights import flatten, unflatten

_LEAD = "lead"
"""How far the head at which the sites take gradients is ahead of the running mean, which is the one that is saved."""
_SOFTENING = 0.3
"""Clipping leaves a head of two classes so sure of itself that few units would give the adapters a gradient."""


def choose_adapter_share(spec: JobSpec, sizes: Mapping[str, int], accounts: Mapping[str, Account | None]) -> float:
    """From the declared sizes, the noise that the sites plan, and the number of weights."""
    allowed = adapter_shares(spec)
    if len(allowed) == 1:
        return allowed[0]
    rounds, whole, sampled = stage_plans(spec, allowed[1])["adapters"].rounds, {}, {}
    for name, account in accounts.items():
        if account and (precision := exact.precision(account.stages.values())):
            size, rate = sizes[name], spec.batch_size(sizes[name]) / sizes[name]
            # The central limit of the sampled releases is near enough for a rule.
            noise = math.log1p(allowed[1] * precision / rounds / rate**2) ** -0.5
            whole[name] = Contributor(size, (), Event(sample_rate=1.0, noise_multiplier=precision**-0.5, steps=1))
            sampled[name] = Contributor(size, (), Event(sample_rate=rate, noise_multiplier=noise, steps=rounds))
    ratios = (float(Strength.of(spec, each).ratio[-1]) for each in (whole, sampled))
    return adapter_share(allowed, Architecture.of(spec), next(ratios), next(ratios) * rounds**0.5)


class StagedTraining:
    """`state` is all that it remembers between rounds."""

    def __init__(self, spec: JobSpec, architecture: Architecture) -> None:
        self.adapter_share: float | None = None
        self.state: Weights = {}
        self.spec, self.architecture = spec, architecture
        self.calibration: Calibration | None = None
        """What the last round found, where that calibrates."""

    @property
    def plans(self) -> dict[Stage, StagePlan]:
        return stage_plans(self.spec, self.adapter_share)

    def stage(self, round_: int) -> Stage:
        return stage_at(self.plans, round_)[0]

    def length(self, round_: int) -> int:
        return len(label_of_coordinates(self.architecture, self.spec, self.stage(round_)))

    def to_train(self, round_: int, weights: Weights) -> Weights:
        """The tensors that the sites need for a round."""
        if self.stage(round_) == "head" and _LEAD in self.state:
            weights = unflatten(
                self.architecture, flatten(self.architecture, weights) + torch.tensor(self.state[_LEAD])
            )
        return weights | {key: value for key, value in self.state.items() if key == CENTRE}

    def change(
        self, round_: int, weights: Weights, total: np.ndarray, found: Strength, planned: Strength
    ) -> Weights | None:
        """How the weights should move after this sum, which is in points of the grid. Had all gone to plan, its
        strength would be `planned`."""
        architecture, (stage, done) = self.architecture, stage_at(self.plans, round_)
        if not found.signal.any():
            return None
        labels = label_of_coordinates(architecture, self.spec, stage).numpy()
        mean = total / GRID / np.where(found.signal > 0, found.signal, np.inf)[labels]
        if stage == "centre":
            self.state[CENTRE] = _centred(Centre.from_array(self.state[CENTRE]), mean, found.ratio[-1]).to_array()
            return None
        if stage == "calibration":
            return self._calibrated(weights, mean, found)
        spans = [slot.span for slot in trained_slots(architecture, self.spec, stage)]
        places = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        gradient = MeanGradient(mean, found.ratio[labels], planned.ratio[labels], architecture, places)
        prefix = f"{stage}/"
        own = {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}
        moved = self._step(stage, done, flatten(architecture, weights), gradient, own)
        others = {key: value for key, value in self.state.items() if "/" not in key}
        self.state = others | {prefix + key: np.ascontiguousarray(value) for key, value in own.items()}
        return unflatten(architecture, moved)

    def _calibrated(self, weights: Weights, mean: np.ndarray, found: Strength) -> Weights | None:
        spec, scale = self.spec, found.units * row_norm(self.spec)
        fitted = fit(spec, mean.reshape(statistic_shape(spec)) * scale, found.units, scale / found.ratio[-1], "release")
        if fitted is None:
            return None
        after, self.calibration = folded(spec, self.architecture, weights, fitted)
        return {name: after[name] - value for name, value in weights.items()}

    def _step(self, stage: Stage, done: int, flat: torch.Tensor, gradient: MeanGradient, own: Weights) -> torch.Tensor:
        spec, architecture, rounds = self.spec, self.architecture, self.plans[stage].rounds
        slots = [slot for slot in architecture.slots if slot.kind == "head"]
        if not slots and spec.has_own_optimizer(stage):
            return self._by_the_jobs_optimizer(stage, done, flat, gradient, own)
        if not slots:
            return gradient.flat(generation_step(gradient, done, rounds, own))
        basis = HeadBasis.centred(slots, Centre.from_array(self.state[CENTRE]))
        start = basis.enter(flat)
        if spec.has_own_optimizer(stage):
            return basis.leave(self._by_the_jobs_optimizer(stage, done, start, gradient, own))
        if stage == "adapters":
            descent = AdapterDescent(spec, architecture, float(self.state[RESPONSE][0]), own)
            after = descent.step(unflatten(architecture, start), gradient, done, rounds)
            return basis.leave(flatten(architecture, after) - start)
        lead = basis.leave(gradient.flat(head_step(spec, gradient, rounds, own))) + torch.tensor(
            self.state.get(_LEAD, 0.0)
        )
        moved = lead / (1 + AVERAGING * done)
        self.state[_LEAD] = (lead - moved).numpy()
        if done + 1 == rounds and "adapters" in self.plans and has_two_classes(spec):
            moved[gradient.places] = _SOFTENING * (flat + moved)[gradient.places] - flat[gradient.places]
        return moved

    def _by_the_jobs_optimizer(
        self, stage: Stage, done: int, start: torch.Tensor, gradient: MeanGradient, state: Weights
    ) -> torch.Tensor:
        """The step that a site would take with the job's keys, but with the optimizer's state kept between rounds."""
        spec, architecture, training = self.spec, self.architecture, self.spec.training
        rates, units = torch.zeros(architecture.size), torch.zeros(architecture.size)
        for slot in trained_slots(architecture, spec, stage):
            rates[slot.span] = training.head_learning_rate if slot.kind == "head" else training.learning_rate
            scale = 1.0 if stage == "head" else architecture.scale(slot, spec.privacy.scales)
            units[slot.span] = scale * clip_norm(spec, stage)
        optimizer = Optimizer(
            training, rates, units * gradient.flat(1 / np.where(gradient.ratio > 0, gradient.ratio, np.inf))
        )
        optimizer.restore(state)
        after = start.clone()
        optimizer.step(
            after, units * gradient.flat(gradient.value), rate_factor(training, done, self.plans[stage].rounds)
        )
        state |= optimizer.state()
        return after - start


def _centred(origin: Centre, mean: np.ndarray, ratio: float) -> Centre:
    """The released mean of the features, drawn towards that of the public text by as much as it is noise."""
    shift, weight = mean[:-1], max(mean[-1], min(3 / ratio, 0.9 * COUNTING))
    trusted = max(0.0, 1 - len(shift) / ratio**2 / max(shift @ shift, 1e-12))
    return replace(origin, mean=origin.mean + origin.spread * torch.from_numpy(trusted * shift * COUNTING / weight))
