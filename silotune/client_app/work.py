"""What a site does for one request, in the order that matters: policy, then charge, then training."""

import hashlib
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from silotune.client_app.holdings import Holdings
from silotune.data.records import supervised
from silotune.data.table import locate
from silotune.eval.scores import score
from silotune.privacy.budget import Budget, batch_size
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.plan import Plan
from silotune.privacy.policy import admit
from silotune.privacy.stream import SecureStream
from silotune.privacy.weight_noise import add_weight_noise
from silotune.schema.errors import RefusalError
from silotune.schema.messages import Answer, Enrolled, Evaluated, Request, Trained
from silotune.schema.progress import watcher
from silotune.schema.site import Site
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.learner import Learner, group_units
from silotune.training.plain import PlainPlan
from silotune.training.trainer import scale_vector, train
from silotune.training.weights import flatten, mismatch, shapes_of, unflatten

Result = tuple[Answer, Weights | None]

_STEPS = "steps"


class Work:
    """Exists only for a request that the site's policy and ledger admit."""

    def __init__(self, request: Request, site: Site, folder: Path) -> None:
        self._request, self._site, self._spec = request, site, request.spec
        spec = request.spec
        self._dataset = admit(spec, site)
        self._labels = supervised(self._dataset, spec.labels) if spec.task == "multi-label" else spec.labels
        if spec.labels and not self._labels:
            raise RefusalError("labels", "The data set has none of the job's labels. Leave this site out.")
        self._ledger = Ledger(Path(locate(site.ledger, folder)))
        self._budget = Budget(self._ledger, site, spec, request.run) if spec.privacy.mechanism == "dp-sgd" else None
        local = site.model_folders.get(spec.model)
        self._architecture = Architecture.of(spec, locate(local, folder) if local else None)
        self._holdings = Holdings(self._dataset, folder, spec, self._architecture)

    def enrol(self) -> Result:
        # A missing file or column should stop the job before any other site has been charged.
        self._holdings.examples("train")
        dataset = self._dataset
        enrolled = Enrolled(
            site=self._site.name,
            size=dataset.size,
            unit=dataset.unit_name,
            labels=self._labels,
            batch_size=batch_size(self._spec, dataset.size),
            evaluates=self._evaluates,
            account=self._budget.account() if self._budget else None,
        )
        return enrolled, None

    def train(self, weights: Weights) -> Result:
        self._check(weights)
        if not 1 <= self._request.round <= self._spec.rounds:
            raise RefusalError("round", f"The job has rounds 1 to {self._spec.rounds}. Ask for one of those.")
        run, digest = self._request.run, self._digest(weights)
        if stored := self._ledger.stored_reply(run, digest):
            update = safetensors.numpy.load(stored)
            return self._trained(int(update.pop(_STEPS)[0])), update

        # All that can fail for want of a file or a model comes first, so that it costs nothing.
        learner, units = self._learner(), group_units(self._holdings.examples("train"))
        plan = self._charge()
        if plan is None:
            return self._trained(0), None
        name = self._site.name
        update = train(
            learner, weights, units, plan, self._request.round, self._labels, lambda: watcher().stepped(name)
        )
        if self._spec.privacy.mechanism == "weight-noise":
            update = self._add_weight_noise(learner, update)
        update = {key: value.astype(self._spec.server.wire_dtype) for key, value in update.items()}
        self._ledger.store_reply(run, digest, safetensors.numpy.save(update | {_STEPS: np.array([plan.steps])}))
        return self._trained(plan.steps), update

    def evaluate(self, weights: Weights) -> Result:
        if not self._evaluates:
            raise RefusalError("evaluation", "This site releases no scores. Use a public validation file.")
        self._check(weights)
        return Evaluated(scores=score(self._learner(), weights, self._holdings.examples("test"))), None

    @property
    def _evaluates(self) -> bool:
        return self._site.policy.evaluation == "releasable" and self._dataset.test is not None

    def _check(self, weights: Weights) -> None:
        if fault := mismatch(weights, shapes_of(self._architecture)):
            raise RefusalError("weights", f"The weights do not fit the job: {fault}. Check that the models agree.")

    def _learner(self) -> Learner:
        compute = self._site.compute
        isolated = self._budget is not None and self._site.policy.arithmetic == "isolated"
        backbone = load_backbone(self._architecture, compute)
        return Learner(backbone, self._spec, self._holdings.cache(compute.cache_mb), isolated)

    def _charge(self) -> Plan | PlainPlan | None:
        request, spec = self._request, self._spec
        if self._budget:
            return self._budget.charge(request.round, request.noise_factor)
        steps = spec.training.local_steps
        job = Job(request.run, spec, self._dataset.population)
        self._ledger.note_unbounded(job, request.round, spec.privacy.mechanism, steps)
        seed = (spec.seed, zlib.crc32(self._site.name.encode()))
        return PlainPlan(batch_size(spec, self._dataset.size), steps, seed, (request.round - 1) * steps)

    def _add_weight_noise(self, learner: Learner, update: Weights) -> Weights:
        dial = self._spec.budgets[self._site.name]
        assert dial is not None
        scales = scale_vector(learner, self._labels).cpu() * max(self._request.noise_factor, self._spec.noise_floor)
        noisy = add_weight_noise(flatten(self._architecture, update), scales, dial, SecureStream())
        return unflatten(self._architecture, noisy)

    def _trained(self, steps: int) -> Trained:
        if self._budget is None:
            return Trained(steps=steps, retired=False, account=None)
        retired = self._budget.is_spent(self._request.noise_factor)
        return Trained(steps=steps, retired=retired, account=self._budget.account())

    def _digest(self, weights: Weights) -> str:
        digest = hashlib.sha256(self._request.model_dump_json(exclude={"simulated_site"}).encode())
        for slot in self._architecture.slots:
            digest.update(weights[slot.name].tobytes())
        return digest.hexdigest()
