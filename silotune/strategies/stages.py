"""The server's side of training in stages. Each round brings one noisy sum, and all that follows is post-processing."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from silotune.privacy import exact
from silotune.privacy.plan import GRID
from silotune.privacy.stages import adapter_shares, stage_at, stage_plans
from silotune.schema.messages import Account, Event
from silotune.schema.run import StagePlan
from silotune.schema.settings import Stage
from silotune.schema.spec import JobSpec
from silotune.strategies import step_sizes
from silotune.strategies.noisy_sum import Contributor, Strength
from silotune.training.architecture import Architecture, Weights
from silotune.training.head_basis import Centre, HeadBasis
from silotune.training.optimizer import Optimizer, rate_factor
from silotune.training.stage_sums import CENTRE, COUNTING, clip_norm, label_of_coordinates, trained_slots
from silotune.training.weights import flatten, unflatten

_LEAD = "lead"
"""How far the head at which the sites take gradients is ahead of the running mean, which is the one that is saved."""


def choose_adapter_share(spec: JobSpec, sizes: Mapping[str, int], accounts: Mapping[str, Account | None]) -> float:
    """From what the whole budget would give as one release over all units."""
    whole = {
        name: Contributor(sizes[name], spec.labels, Event(sample_rate=1.0, noise_multiplier=precision**-0.5, steps=1))
        for name, account in accounts.items()
        if account and (precision := exact.precision(account.stages.values()))
    }
    architecture = Architecture.of(spec)
    adapters = sum(int(np.prod(slot.shape)) for slot in architecture.slots if slot.kind in ("a", "b"))
    return step_sizes.adapter_share(adapter_shares(spec), float(Strength.of(spec, whole).ratio[-1]), adapters)


class StagedTraining:
    """`state` is all that it remembers between rounds."""

    def __init__(self, spec: JobSpec, architecture: Architecture) -> None:
        self.adapter_share: float | None = None
        self.state: Weights = {}
        self.spec, self.architecture = spec, architecture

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
        self,
        round_: int,
        weights: Weights,
        total: np.ndarray,
        found: Strength,
        planned: Strength,
        origin: np.ndarray | None,
    ) -> Weights | None:
        """How the weights should move after this sum, which is in points of the grid.

        `planned` is its strength had all gone to plan, and `origin` the public `Centre`, if the sites sent it.
        """
        architecture, (stage, done) = self.architecture, stage_at(self.plans, round_)
        if origin is not None:
            self.state[CENTRE] = origin
        if not found.signal.any():
            return None
        labels = label_of_coordinates(architecture, self.spec, stage).numpy()
        mean = total / GRID / np.where(found.signal > 0, found.signal, np.inf)[labels]
        if stage == "centre":
            self.state[CENTRE] = _centred(Centre.from_array(self.state[CENTRE]), mean, found.ratio[-1]).to_array()
            return None
        places = np.concatenate(
            [np.arange(slot.span.start, slot.span.stop) for slot in trained_slots(architecture, self.spec, stage)]
        )
        moved = torch.zeros(architecture.size)
        if self._has_own_optimizer(stage):
            start = self._basis_enter(flatten(architecture, weights))[places]
            moved[places] = self._by_the_jobs_optimizer(stage, done, start, mean, found.ratio[labels])
            return unflatten(architecture, self._basis_leave(moved))
        rule = step_sizes.head_descent if stage == "head" else step_sizes.adapter_descent
        descent = rule(self.spec, planned.ratio, self.plans[stage].rounds)
        # A sum that is weaker than planned, or stronger through feedback, counts in proportion to its precision.
        rate = np.minimum(descent.rate * (found.ratio / np.maximum(planned.ratio, 1e-9)) ** 2, descent.most)
        velocity = descent.momentum[labels] * self.state.get(stage, 0.0) - rate[labels] * mean
        self.state[stage] = velocity.astype(np.float32)
        moved[places] = torch.from_numpy(self.state[stage])
        moved = self._basis_leave(moved)
        if stage == "head":
            lead = moved + torch.tensor(self.state.get(_LEAD, 0.0))
            moved = lead / (1 + step_sizes.AVERAGING * done)
            self.state[_LEAD] = (lead - moved).numpy()
        return unflatten(architecture, moved)

    def _has_own_optimizer(self, stage: Stage) -> bool:
        rate = "head_learning_rate" if stage == "head" else "learning_rate"
        training = self.spec.training
        return bool(
            self.spec.task == "generation"
            or training.weight_decay
            or training.warmup
            or training.model_fields_set & {rate, "optimizer", "momentum", "schedule"}
        )

    def _by_the_jobs_optimizer(
        self, stage: Stage, done: int, start: torch.Tensor, mean: np.ndarray, ratio: np.ndarray
    ) -> torch.Tensor:
        """The step that a site would take with these keys, but with the optimizer's state kept between rounds."""
        spec, architecture, training = self.spec, self.architecture, self.spec.training
        slots = trained_slots(architecture, spec, stage)
        sizes = torch.tensor([slot.span.stop - slot.span.start for slot in slots])
        rates = [training.head_learning_rate if slot.kind == "head" else training.learning_rate for slot in slots]
        scales = [1.0 if stage == "head" else architecture.scale(slot, spec.privacy.scales) for slot in slots]
        unit = clip_norm(spec, stage) * torch.tensor(scales).repeat_interleave(sizes)
        deviations = unit / torch.from_numpy(np.where(ratio > 0, ratio, np.inf)).float()
        optimizer, prefix = Optimizer(training, torch.tensor(rates).repeat_interleave(sizes), deviations), f"{stage}/"
        optimizer.restore({key.removeprefix(prefix): v for key, v in self.state.items() if key.startswith(prefix)})
        after = start.clone()
        optimizer.step(
            after, unit * torch.from_numpy(mean).float(), rate_factor(training, done, self.plans[stage].rounds)
        )
        self.state |= {prefix + key: value for key, value in optimizer.state().items()}
        return after - start

    def _basis(self) -> HeadBasis | None:
        slots = [slot for slot in self.architecture.slots if slot.kind == "head"]
        return HeadBasis.centred(slots, Centre.from_array(self.state[CENTRE])) if slots else None

    def _basis_enter(self, flat: torch.Tensor) -> torch.Tensor:
        return basis.enter(flat) if (basis := self._basis()) else flat

    def _basis_leave(self, flat: torch.Tensor) -> torch.Tensor:
        return basis.leave(flat) if (basis := self._basis()) else flat


def _centred(origin: Centre, mean: np.ndarray, ratio: float) -> Centre:
    """The released mean of the features, drawn towards that of the public text by as much as it is noise."""
    shift, weight = mean[:-1], max(mean[-1], min(3 / ratio, 0.9 * COUNTING))
    trusted = max(0.0, 1 - len(shift) / ratio**2 / max(shift @ shift, 1e-12))
    return replace(origin, mean=origin.mean + origin.spread * torch.from_numpy(trusted * shift * COUNTING / weight))
