"""What a site does for one request, in the order that matters: policy, then charge, then training."""

import hashlib
import logging
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from silotune.client_app.holdings import Holdings
from silotune.data.records import supervised
from silotune.data.table import locate
from silotune.eval.fairness import spreads
from silotune.eval.judge import Judge
from silotune.eval.noisy import noisy_scores, unit_norm
from silotune.eval.scorers import Scorer, load_scorers
from silotune.eval.scores import score
from silotune.privacy.budget import Budget, batch_size
from silotune.privacy.ledger import Job, Ledger
from silotune.privacy.plan import Plan
from silotune.privacy.policy import admit, release
from silotune.privacy.stream import SecureStream
from silotune.privacy.weight_noise import add_weight_noise
from silotune.schema.errors import InputError, RefusalError
from silotune.schema.messages import Answer, Enrolled, Evaluated, Request, Trained
from silotune.schema.metrics import Scores
from silotune.schema.progress import watcher
from silotune.schema.site import Site
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.hardware import choose_device
from silotune.training.learner import Learner, group_units
from silotune.training.plain import PlainPlan
from silotune.training.trainer import scale_vector, train
from silotune.training.weights import flatten, mismatch, shapes_of, unflatten

log = logging.getLogger(__name__)

Result = tuple[Answer, Weights | None]

_STEPS = "steps"


class Work:
    """Exists only for a request that the site's policy and ledger admit."""

    def __init__(self, request: Request, site: Site, folder: Path) -> None:
        self._request, self._site, self._spec = request, site, request.spec
        spec = request.spec
        self._dataset = admit(spec, site)
        self._release = release(spec, site)
        parts = [self._dataset, *(site.datasets[name] for name in self._dataset.pooled_with)]
        held = {label for part in parts for label in supervised(part, spec.labels)}
        self._labels = [label for label in spec.labels if label in held or spec.task != "multi-label"]
        if spec.labels and not self._labels:
            raise RefusalError("labels", "The data set has none of the job's labels. Leave this site out.")
        self._ledger = Ledger(Path(locate(site.ledger, folder)))
        self._budget = Budget(self._ledger, site, spec, request.run) if spec.privacy.mechanism == "dp-sgd" else None
        local = site.model_folders.get(spec.model)
        self._architecture = Architecture.of(spec, locate(local, folder) if local else None)
        self._parts = [Holdings(part, folder, spec, self._architecture) for part in parts]
        self._holdings = self._parts[0]
        self._scorer_paths = {name: locate(path, folder) for name, path in site.scorer_paths.items()}

    def enrol(self) -> Result:
        # A missing file, column or scorer should stop the job before any site has been charged.
        self._holdings.examples("train")
        if self._release != "none":
            self._holdings.examples("test")
            self._scorers(final=True)
        dataset = self._dataset
        enrolled = Enrolled(
            site=self._site.name,
            size=dataset.size,
            unit=dataset.unit_name,
            labels=self._labels,
            batch_size=batch_size(self._spec, dataset.size),
            evaluates=self._release != "none",
            batched=self._site.policy.arithmetic == "batched",
            account=self._budget.account() if self._budget else None,
        )
        return enrolled, None

    def train(self, weights: Weights) -> Result:
        self._check(weights)
        self._check_round(first=1)
        run, digest = self._request.run, self._digest(weights)
        if stored := self._ledger.stored_reply(run, "train", digest):
            update = safetensors.numpy.load(stored)
            return self._trained(int(update.pop(_STEPS)[0])), update

        # All that can fail for want of a file or a model comes first, so that it costs nothing.
        learner = self._learner()
        units = [unit for part in self._parts for unit in group_units(part.examples("train"))]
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
        content = safetensors.numpy.save(update | {_STEPS: np.array([plan.steps])})
        self._ledger.store_reply(run, "train", digest, content)
        return self._trained(plan.steps), update

    def evaluate(self, weights: Weights) -> Result:
        if self._release == "none":
            raise RefusalError("evaluation", "This site releases no scores. Use a public validation file.")
        self._check(weights)
        self._check_round(first=0)
        final = self._request.final
        judge = Judge(self._learner(), self._scorers(final), self._holdings.answers())
        if self._release == "noisy":
            return self._noisy(judge, weights), None
        measures = (judge.measure(weights, part.examples("test")) for part in self._parts)
        scores = {str(at): score(each, self._site.name, intervals=final) for at, each in enumerate(measures)}
        if len(scores) > 1:
            means = {metric: spread.mean for metric, spread in spreads(scores).items()}
            return Evaluated(scores=Scores.model_validate(means)), None
        return Evaluated(scores=scores["0"]), None

    def _noisy(self, judge: Judge, weights: Weights) -> Evaluated:
        assert self._budget is not None
        request, digest = self._request, self._digest(weights)
        stored = self._ledger.stored_reply(request.run, "scores", digest)
        if stored is None:
            units = group_units(self._holdings.examples("test"))
            plan = self._budget.charge_scores(request.round, unit_norm(self._spec, request.final, self._labels))
            stored = noisy_scores(judge, weights, units, plan, self._labels).model_dump_json().encode()
            self._ledger.store_reply(request.run, "scores", digest, stored)
        return Evaluated(scores=Scores.model_validate_json(stored), account=self._budget.account())

    def _scorers(self, final: bool) -> dict[str, Scorer]:
        try:
            return load_scorers(self._spec.evaluation, final, self._scorer_paths, choose_device(self._site.compute))
        except InputError as error:
            log.error("%s", error)
            raise RefusalError("scorers", "A scorer of the job does not load here. The site's log says why.") from None

    def _check(self, weights: Weights) -> None:
        if fault := mismatch(weights, shapes_of(self._architecture)):
            raise RefusalError("weights", f"The weights do not fit the job: {fault}. Check that the models agree.")

    def _check_round(self, first: int) -> None:
        if not first <= self._request.round <= self._spec.rounds:
            raise RefusalError("round", f"The job has rounds 1 to {self._spec.rounds}. Ask for one of those.")

    def _learner(self) -> Learner:
        compute = self._site.compute
        isolated = self._budget is not None and self._site.policy.arithmetic == "isolated"
        backbone = load_backbone(self._architecture, compute)
        return Learner(backbone, self._spec, self._holdings.cache(compute), isolated)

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
