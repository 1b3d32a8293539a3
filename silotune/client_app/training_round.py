"""One round of training at a site: the budget and the data, as a mechanism may use them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from silotune.privacy.budget import Budget
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.plain import PlainPlan
from silotune.privacy.plan import Plan, StepPlan
from silotune.privacy.stages import stage_of
from silotune.privacy.stream import SecureStream
from silotune.progress import watcher
from silotune.schema.messages import Request
from silotune.training.architecture import Weights
from silotune.training.learner import Learner, Unit
from silotune.training.stage_sums import clip_norm, stage_total, supervised
from silotune.training.trainer import scale_vector, train
from silotune.training.weights import flatten, shapes_of, unflatten


@dataclass(frozen=True)
class SiteData:
    name: str
    size: int
    labels: Sequence[str]
    """Those that the site supervises."""
    learner: Learner
    units: Sequence[Unit]


class TrainingRound:
    """`cohort` is the number of sites in the round's secure sum, all with keys that this site has pinned."""

    def __init__(
        self,
        request: Request,
        weights: Weights,
        data: SiteData,
        budget: Budget | None,
        ledger: Ledger,
        job: Job,
        cohort: int,
    ) -> None:
        self.spec, self.epsilon, self.noise_factor = request.spec, request.spec.budgets[data.name], request.noise_factor
        self._number, self._weights, self._data, self._learner = request.round, weights, data, data.learner
        self._budget, self._ledger, self._job = budget, ledger, job
        self._stage, self._cohort = stage_of(request), cohort

    def charge(self) -> Plan | None:
        assert self._budget is not None
        if self._stage is None:
            return self._budget.charge(self._number, self.noise_factor)
        norm = clip_norm(self.spec, self._stage)
        return self._budget.charge(self._number, self.noise_factor, self._stage, norm, self._cohort)

    def clipped_total(self, plan: Plan) -> torch.Tensor:
        assert self._stage is not None
        total = stage_total(self._learner, self.spec, self._stage, self._weights, self._data.units, plan)
        watcher().stepped(self._data.name)
        return total

    def trained_here(self) -> torch.Tensor:
        assert self._stage is not None
        return supervised(self._learner.architecture, self.spec, self._stage, self._data.labels)

    def record_unbounded(self) -> None:
        self._ledger.note_unbounded(self._job, self._number)

    def plain_plan(self) -> PlainPlan:
        spec, steps = self.spec, self.spec.training.local_steps
        seed, first = (spec.seed, zlib.crc32(self._data.name.encode())), (self._number - 1) * steps
        return PlainPlan(spec.batch_size(self._data.size), steps, seed, first, spec.privacy.max_rows_per_unit)

    def train(self, plan: StepPlan, *, sampled_by: Plan | None = None, cached: bool = True) -> Weights:
        learner, units = self._learner, sampled_by.sample(self._data.units) if sampled_by else self._data.units
        if not cached:
            learner.cache = None
        stepped = partial(watcher().stepped, self._data.name)
        return train(learner, self._weights, units, plan, self._number, self._data.labels, stepped)

    def with_noise(self, update: Weights, deviation: float) -> Weights:
        architecture, scales = self._learner.architecture, scale_vector(self._learner, self._data.labels).cpu()
        noise = SecureStream().normal(len(scales)).float() * scales * deviation
        return unflatten(architecture, flatten(architecture, update) + noise)

    def on_wire(self, update: Weights | None) -> Weights:
        shapes, dtype = shapes_of(self._learner.architecture, self.spec.trains_a), self.spec.server.wire_dtype
        with np.errstate(over="ignore"):
            return {key: update[key].astype(dtype) if update else np.zeros(shapes[key], dtype) for key in shapes}
