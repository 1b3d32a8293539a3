"""What a site does for one request, in the order that matters: policy, then approval, then charge, then training."""

import hashlib
import logging
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from silotune.client_app.counting_round import CountingRound
from silotune.client_app.dataset import LocalDataset, keep_for
from silotune.client_app.received import keep_adapter, site_card
from silotune.client_app.replies import Result
from silotune.client_app.training_round import SiteData, TrainingRound
from silotune.data.inputs import input_columns
from silotune.data.inspect.lengths import Ruler
from silotune.data.readers.table import locate
from silotune.errors import InputError, RefusalError
from silotune.eval.evaluator import Evaluator
from silotune.eval.fairness import spreads
from silotune.eval.noisy import noisy_scores, unit_norm
from silotune.eval.scorers import Scorer, load_scorers
from silotune.eval.scores import score
from silotune.io.disk import require_room_for_round
from silotune.io.files import full_path
from silotune.privacy.budget import Budget
from silotune.privacy.consent import require_consent
from silotune.privacy.flood import count_written
from silotune.privacy.keys import roster_key
from silotune.privacy.ledger import Job, spending
from silotune.privacy.lifetime import lifetime_statement
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.plan import GRID, VARIANCE
from silotune.privacy.policy import admit, approving_rule, isolates_rows, score_policy
from silotune.privacy.secure_sum import Masks, pinned
from silotune.privacy.stages import stage_of
from silotune.protocol.masked import mask, mask_release
from silotune.protocol.tensors import checked_weights
from silotune.protocol.update import Update
from silotune.schema.messages import Enrolled, Evaluated, Received, Request, Trained
from silotune.schema.metrics import Scores
from silotune.schema.run import AdapterInfo
from silotune.schema.site import Participation, Site
from silotune.tasks import task_of
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import DiskCache, FrozenCache
from silotune.training.fitted_a import fitted_a, needs_fitting
from silotune.training.hardware import choose_device
from silotune.training.head_basis import Centre
from silotune.training.identity import backbone_digest
from silotune.training.learner import Learner, Unit, group_units
from silotune.training.stage_sums import CENTRE, origin, trained_slots
from silotune.training.streaming import check_streaming
from silotune.training.trial import try_public_rows
from silotune.training.weights import digest_of

log = logging.getLogger(__name__)

_STEPS = "steps"
# The parts of a request on which the answer depends. The masks go on afterwards.
_DECIDES = {"run", "spec", "round", "noise_factor", "final", "seeded_a", "adapter_share", "calibration"}


class RequestHandler:
    """Answers one request. It cannot be made unless the site's policy, ledger and privacy officer admit the request.

    A dry run does not consume the approval.
    """

    def __init__(self, request: Request, site: Site, folder: Path, *, dry_run: bool = False) -> None:
        self._request, self._site, self._spec, self._folder = request, site, request.spec, folder
        spec, self._mechanism = request.spec, mechanism_of(request.spec)
        self._dataset = admit(spec, site)
        self._score_policy = score_policy(spec, site)
        parts = [self._dataset, *(site.datasets[name] for name in self._dataset.pooled_with)]
        held = {label for part in parts for label in task_of(spec).supervised(part)}
        self._labels = [label for label in spec.outputs if label in held]
        if spec.labels and not self._labels:
            raise RefusalError("labels", "The data set has none of the job's labels. Leave this site out.")
        self._outbound = OutboundLog.of(site, folder)
        self._outbound.check(request.witnessed)
        self._ledger, self._job = self._outbound.ledger, Job(request.run, spec, self._dataset.population)
        self._key = roster_key(full_path(site.keys, folder)) if spec.server.secure_sum else None
        self._roster = pinned(site, self._key, spec.budgets) if self._key else {}
        self._budget = (
            Budget(self._ledger, site, spec, request.run, request.adapter_share) if self._mechanism.accounted else None
        )
        require_consent(self._ledger, request.run, spec, approving_rule(spec, site), use=not dry_run)
        self._architecture = Architecture.of(spec, site.model_source(spec.model, folder))
        if request.backbone and request.backbone != backbone_digest(self._architecture.source):
            raise RefusalError("backbone", "This site's copy of the model has changed. It must restore it.")
        keep_for((request.run, spec.digest, self._architecture, site.compute, site.policy.arithmetic))
        self._parts = [LocalDataset(part, folder, spec, self._architecture) for part in parts]
        self._local = self._parts[0]
        self._scorer_paths = {name: locate(path, folder) for name, path in site.scorer_paths.items()}

    def enrol(self) -> Result:
        # A missing file, column or scorer should stop the job before any site has been charged.
        self._local.examples("train")
        if self._score_policy != "none":
            self._local.examples("test")
            self._scorers(final=True)
        if self._budget and not self._spec.statistics:
            try_public_rows(self._learner())
        if self._site.compute.stream and not self._spec.statistics:
            self._learner()
        dataset = self._dataset
        enrolled = Enrolled(
            site=self._site.name,
            size=dataset.size,
            unit=dataset.unit_name,
            labels=self._labels,
            batch_size=self._spec.batch_size(dataset.size),
            evaluates=self._score_policy != "none",
            batched=self._site.policy.arithmetic == "batched",
            account=self._budget.account() if self._budget else None,
            backbone=None if self._request.simulated_site else backbone_digest(self._architecture.source),
            roster=self._roster,
            min_cohort=self._site.policy.min_cohort if self._key else None,
        )
        return Result(enrolled)

    def train(self, weights: Weights) -> Result:
        counts = self._spec.statistics
        weights = {} if counts else checked_weights(self._request, self._architecture, weights, to_train=True)
        self._check_round(first=1)
        request, mechanism, masks = self._request, self._mechanism, self._masks(weights)
        # A share of the noise hides nothing by itself, so it is never kept without its masks, nor given other ones.
        key = masks.label if masks and mechanism.shares_noise else self._digest(weights)
        stored = self._ledger.stored_reply(request.run, "train", key) if mechanism.resends_replies else None
        if masks:
            self._outbound.check_label(request, masks.label, again=stored is not None)
        if stored:
            update = safetensors.numpy.load(stored)
            steps = int(update.pop(_STEPS)[0])
        elif trained := self._count(masks) if counts else self._round(weights, masks):
            steps, update = trained
            if mechanism.shares_noise:
                update = self._masked(update, masks)
            if mechanism.resends_replies:
                content = safetensors.numpy.save(update | {_STEPS: np.array([steps])})
                self._ledger.store_reply(request.run, "train", key, content)
        else:
            return Result(self._trained(0))
        if masks and not mechanism.shares_noise:
            update = self._masked(update, masks)
        return Result(self._trained(steps), update, masks.label if masks else None)

    def _round(self, weights: Weights, masks: Masks | None) -> tuple[int, Weights] | None:
        request, spec, cohort = self._request, self._spec, len(masks.cohort) if masks else 1
        # All that can fail for want of a file or a model comes first, so that it costs nothing.
        require_room_for_round(self._ledger.path.parent, self._architecture.size)
        learner, public = self._learner(), Weights()
        if self._budget:
            # Another program may have taken a real site's GPU since the last round.
            try_public_rows(learner, again=learner.backbone.device.type == "cuda" and not request.simulated_site)
        if spec.stages and self._architecture.head:
            public = {} if CENTRE in weights else origin(learner)
            learner = self._learner(Centre.from_array((weights | public)[CENTRE]))
        if needs_fitting(spec, self._architecture, weights):
            public = fitted_a(learner, weights)
            weights = weights | public
        data = SiteData(self._site.name, self._dataset.size, self._labels, learner, self._units())
        self._note_assumption(cohort)
        # Under PowerDP a round may not use the cache. A short job leaves many units undrawn.
        draws = spec.rounds * spec.training.local_steps * spec.batch_size(self._dataset.size)
        if draws >= self._dataset.size and not self._mechanism.trusts_server:
            learner.stream([example for unit in data.units for example in unit])
        site = TrainingRound(request, weights, data, self._budget, self._ledger, self._job, cohort)
        trained = self._mechanism.site_round(site)
        return trained and (trained[0], trained[1] | public)

    def _count(self, masks: Masks | None) -> tuple[int, Weights]:
        assert self._budget is not None
        assert self._mechanism.site_sum is not None
        cohort, ruler = len(masks.cohort) if masks else 1, Ruler(1, self._architecture.source)
        rows = self._local.rows("train")
        self._note_assumption(cohort)
        return self._mechanism.site_sum(CountingRound(self._spec, *rows, ruler, self._budget, cohort))

    def _note_assumption(self, cohort: int) -> None:
        if self._mechanism.honest_sites(self._spec.privacy, cohort) > 1:
            assumed = self._site.populations[self._job.population].dishonest_sites
            assert assumed is not None
            self._outbound.note_assumption(self._request, self._job.population, assumed)

    def _masks(self, weights: Weights) -> Masks | None:
        if self._key is None:
            return None
        request, terms = self._request, None
        if stage := stage_of(request):
            layout = [(slot.name, slot.shape) for slot in trained_slots(self._architecture, self._spec, stage)]
            terms = {"kind": stage, "layout": layout, "variance": VARIANCE, "grid": GRID}
        return Masks.of(request, digest_of(weights), self._site, self._key, terms)

    def _masked(self, update: Weights, masks: Masks | None) -> Weights:
        assert masks is not None
        if self._spec.stages:
            return mask_release(update, masks)
        own = Update(update, self._dataset.size, [label in self._labels for label in self._spec.outputs])
        return mask(own, self._architecture.head_tensors, masks)

    def evaluate(self, weights: Weights) -> Result:
        if self._score_policy == "none":
            raise RefusalError("evaluation", "This site releases no scores. Use a public validation file.")
        weights = checked_weights(self._request, self._architecture, weights)
        self._check_round(first=0)
        final = self._request.final
        evaluator = Evaluator(self._learner(), self._scorers(final), self._local.answers(), self._request.calibration)
        if self._score_policy == "noisy":
            return Result(self._noisy(evaluator, weights))
        # Where every run is approved unseen, a limit for each would bound nothing.
        self._ledger.note_exact_scores(self._job, self._digest(weights), limited=self._site.policy.approval == "manual")
        measures = (evaluator.measure(weights, part.examples("test")) for part in self._parts)
        scores = {str(at): score(each, self._site.name, intervals=final) for at, each in enumerate(measures)}
        if len(scores) > 1:
            means = {metric: spread.mean for metric, spread in spreads(scores).items()}
            return Result(Evaluated(scores=Scores.model_validate(means)))
        return Result(Evaluated(scores=scores["0"]))

    def receive(self, weights: Weights) -> Result:
        site, spec, run = self._site, self._spec, self._request.run
        if spec.statistics:
            raise RefusalError("task", "Statistics train no model. Send the site no adapter.")
        account = self._budget.account() if self._budget else None
        stated = self._mechanism.guarantee(spec.privacy, self._dataset.unit_name, spec.budgets[site.name], account)
        info = AdapterInfo(recipe=spec.recipe(), columns=input_columns(self._dataset), run=run)
        lifetime = lifetime_statement(site, self._outbound, self._job.population)
        card = site_card(site.name, run, spec.digest, stated.statement, lifetime)
        weights = checked_weights(self._request, self._architecture, weights)
        with self._ledger.transaction() as db:
            count_written(db, 0 if spending(db, run) else sum(tensor.nbytes for tensor in weights.values()))
        keep_adapter(
            full_path(site.adapters, self._folder) / run,
            info,
            self._architecture,
            weights,
            card,
            self._request.calibration,
        )
        keep_for(None)
        return Result(Received())

    def _noisy(self, evaluator: Evaluator, weights: Weights) -> Evaluated:
        assert self._budget is not None
        request, digest = self._request, self._digest(weights)
        stored = self._ledger.stored_reply(request.run, "scores", digest)
        if stored is None:
            try_public_rows(evaluator.learner)
            units = group_units(self._local.examples("test"))
            evaluator.learner.stream(self._local.examples("test"))
            plan = self._budget.charge_scores(request.round, unit_norm(self._spec, request.final, self._labels))
            stored = noisy_scores(evaluator, weights, units, plan, self._labels).model_dump_json().encode()
            self._ledger.store_reply(request.run, "scores", digest, stored)
        return Evaluated(scores=Scores.model_validate_json(stored), account=self._budget.account())

    def _scorers(self, final: bool) -> dict[str, Scorer]:
        try:
            return load_scorers(self._spec.evaluation, final, self._scorer_paths, choose_device(self._site.compute))
        except InputError as error:
            log.error("%s", error)
            raise RefusalError("scorers", "A scorer of the job does not load here. The site's log says why.") from None

    def _check_round(self, first: int) -> None:
        if not first <= self._request.round <= self._spec.rounds:
            raise RefusalError("round", f"The job has rounds 1 to {self._spec.rounds}. Ask for one of those.")

    @cached_property
    def _cache(self) -> FrozenCache:
        return self._local.cache(self._site.compute)

    def _learner(self, centre: Centre | None = None) -> Learner:
        check_streaming(self._spec, self._architecture, self._site.compute)
        backbone, cache = load_backbone(self._architecture, self._site.compute), self._cache
        if isinstance(cache, DiskCache):
            longest = self._architecture.longest_row(self._spec.training)
            size = self._local.most_rows() * backbone.frozen.stored_bytes(longest)
            cache.reserve(self._site.name, size, self._ledger.path.parent)
        isolated = isolates_rows(self._spec, self._site)
        return Learner(backbone, self._spec, cache, isolated, self._spec.trains_a, centre)

    def _units(self) -> list[Unit]:
        if not self._ledger.participation(self._request.run):
            held = Participation(spec=self._spec, canaries=self._dataset.canaries, digest=self._local.digest())
            self._ledger.note_participation(self._request.run, held)
        return [unit for part in self._parts for unit in group_units(part.examples("train"))]

    def _trained(self, steps: int) -> Trained:
        if self._budget is None:
            return Trained(steps=steps, retired=False, account=None)
        retired = self._budget.is_spent(self._request.noise_factor)
        return Trained(steps=steps, retired=retired, account=self._budget.account())

    def _digest(self, weights: Weights) -> str:
        digest = hashlib.sha256(self._request.model_dump_json(include=_DECIDES).encode())
        for name in (*(slot.name for slot in self._architecture.slots), CENTRE):
            digest.update(weights[name].tobytes() if name in weights else b"")
        return digest.hexdigest()
