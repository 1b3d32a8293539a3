"""Federated averaging over Silotune's sites, as a Flower strategy."""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from silotune.errors import InputError, RunError
from silotune.eval.fairness import spreads
from silotune.privacy.mechanisms import mechanism_of
from silotune.protocol import enrolment, masked, wire
from silotune.protocol.cohorts import Cohorts, willing
from silotune.protocol.exchange import Outcome, RepeatingGrid, reasons, send
from silotune.protocol.roster import Roster, scheduled
from silotune.protocol.tensors import what_to_send
from silotune.protocol.update import Update, implausible
from silotune.schema import settings
from silotune.schema.calibration import Calibration
from silotune.schema.combinations import conflict
from silotune.schema.messages import (
    LABEL_USED,
    ONE_ATTEMPT,
    Account,
    Attempt,
    Enrolled,
    Evaluated,
    Received,
    Refused,
    Request,
    Trained,
)
from silotune.schema.metrics import Scores
from silotune.schema.run import ServerNoise, SiteRound, StrategyState
from silotune.schema.spec import JobSpec
from silotune.strategies.averaging import ServerOptimizer, mean_update
from silotune.strategies.releases import change_from_releases, fault_in_release, with_fitted_a
from silotune.strategies.stages import StagedTraining, choose_adapter_share
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import initial_weights, mismatch, shapes_of

log = logging.getLogger(__name__)

_STAGES = "stages/"


@dataclass(frozen=True)
class RoundResult:
    weights: Weights | None
    """None where the round leaves them as they were."""
    sites: dict[str, SiteRound]
    server_seconds: float = 0.0


class SiteFedAvg(Strategy):
    """Size-weighted averaging with a quorum and a check on every update. The sites run Silotune's ClientApp.

    `run` identifies the job in the sites' ledgers; pass the same one to go on with the same budget. `simulated` maps
    site names to site files, for nodes of Flower's simulation engine.
    """

    name: ClassVar[settings.Strategy] = "fedavg"
    adds_noise: ClassVar[bool] = False

    def __init__(self, spec: JobSpec, *, run: str | None = None, simulated: Mapping[str, str] | None = None) -> None:
        self._check(spec)
        self.spec = spec.model_copy(update=spec.under(self.name))
        self.run = run or uuid.uuid4().hex
        self.architecture = Architecture.of(spec)
        self.roster = Roster(self.spec, simulated or {})
        self.members: dict[str, Enrolled] = {}
        self.accounts: dict[str, Account | None] = {}
        self.retired: set[str] = set()
        self.noise_factor = 1.0
        self.report: dict[str, SiteRound] = {}
        """What each site did in the latest `aggregate_train`, whose result has no place for that."""
        self.scores: dict[str, Scores] = {}
        """What each site released in the latest `aggregate_evaluate`."""
        self.stages = StagedTraining(self.spec, self.architecture) if spec.stages else None
        """Where the job has stages, it turns the sites' sums into the one update that `combine` gets."""
        self.calibration: Calibration | None = None
        """Of the final weights. The sites get it with those, to score them and to keep."""
        self._simulated = bool(simulated)
        self._known: Mapping[str, Enrolled] = {}
        self._round = 0
        self._abandoned: dict[str, SiteRound] = {}
        """The sites that the round in hand has left out, or asked in an earlier attempt."""
        self._cohorts = Cohorts(self.spec, self.roster)
        self._optimizer = ServerOptimizer(spec.server)
        self._weights: Weights = {}
        self._update_shapes = shapes_of(self.architecture, self.spec.trains_a)

    def initial_arrays(self) -> ArrayRecord:
        return wire.to_record(initial_weights(self.architecture, self.spec.seed))

    def enrol(self, grid: Grid, waiting: Callable[[str], None] = log.warning) -> None:
        """Done before the first round unless you call it sooner. `waiting` hears what holds it up."""
        if not self.members:
            self.members = enrolment.enrol(grid, self.roster, self._request(), self._known, waiting)
            self.accounts = {name: member.account for name, member in self.members.items()}
        if self.stages and self.stages.adapter_share is None:
            sizes = {name: member.size for name, member in self.members.items()}
            self.stages.adapter_share = choose_adapter_share(self.spec, sizes, self.accounts)

    def train_round(self, grid: Grid, server_round: int, weights: Weights) -> RoundResult:
        """Ask the sites to train, repeat a secure sum that a dropout has spoilt, and combine the replies."""
        messages = self.configure_train(server_round, wire.to_record(weights), ConfigRecord(), grid)
        replies = self._exchange(grid, messages, self.spec.server.timeout)
        began = time.monotonic()
        return replace(self._conclude(server_round, replies), server_seconds=time.monotonic() - began)

    def evaluate_round(self, grid: Grid, server_round: int, weights: Weights, *, final: bool) -> dict[str, Scores]:
        """The scores that the sites release: those that `server.evaluate_every` has due, or if `final` all."""
        messages = self.configure_evaluate(server_round, wire.to_record(weights), ConfigRecord({"final": final}), grid)
        return self._read_scores(server_round, send(grid, messages, self.spec.server.timeout))

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        """Flower's own loop, which sends once in a round, over a grid that also repeats a spoilt secure sum."""
        return super().start(cast(Grid, RepeatingGrid(grid, self._exchange)), *arguments, **options)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.enrol(grid)
        self._round, self._weights, self._abandoned = server_round, wire.to_weights(arrays), {}
        names = [name for name in scheduled(self.spec, list(self.members), server_round) if self._takes_part(name)]
        least = max([self._quorum(len(names)), *(self.members[name].min_cohort or 0 for name in names)])
        self.roster.wait_for(grid, names, min(least, len(names)), self.spec.server.timeout)
        if not self.spec.server.secure_sum:
            return self._ask_to_train(grid, names)
        attempt = self._cohorts.first(grid, self._request(), names, self.members)
        self._abandoned = {name: SiteRound(dropped=fault) for name, fault in self._cohorts.left_out.items()}
        return self._ask_to_train(grid, list(attempt.cohort), attempt)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        result = self._conclude(server_round, replies)
        self.report, used = result.sites, sum(bool(site.steps and not site.dropped) for site in result.sites.values())
        metrics = MetricRecord({"sites": used, "noise-factor": self.noise_factor})
        return None if result.weights is None else wire.to_record(result.weights), metrics

    def combine(self, server_round: int, weights: Weights, updates: Sequence[Update]) -> Weights | None:
        """The next weights, from at least one checked update. None leaves them as they are."""
        return self._averaged(weights, updates)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        every = self.spec.server.evaluate_every
        final = bool(config.get("final")) or server_round == self.spec.rounds
        due = final or (every and server_round % every == 0)
        names = [name for name, member in self.members.items() if due and member.evaluates]
        return self._ask(
            grid,
            MessageType.EVALUATE,
            names,
            wire.to_weights(arrays),
            whole=not self.stages,
            round=server_round,
            final=final,
        )

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        self.scores = self._read_scores(server_round, replies)
        return MetricRecord({metric: spread.mean for metric, spread in spreads(self.scores).items()}) or None

    def deliver(self, grid: Grid, arrays: ArrayRecord, names: Sequence[str] | None = None) -> list[str]:
        """Send the final weights to these sites, or to all. Returns those that did not take them."""
        self.enrol(grid)
        kind, missed = f"{MessageType.QUERY}.{wire.DELIVER}", []
        messages = self._ask(
            grid, kind, list(self.members) if names is None else names, wire.to_weights(arrays), whole=True
        )
        for name, outcome in self.roster.read(send(grid, messages, self.spec.server.timeout)).items():
            if not isinstance(outcome.answer, Received):
                log.warning("Site '%s' has not got the adapter: %s.", name, outcome.fault)
                missed.append(name)
        return missed

    def is_over(self) -> str | None:
        """Why no further round can be trained, if none can."""
        if self.retired >= self.members.keys():
            return "every site has spent its budget"
        if self.spec.server.secure_sum and not willing(self.members, [*filter(self._takes_part, self.members)]):
            return "too few sites have budget left for a secure sum"
        return None

    def summary(self) -> None:
        log.info("%s with %s over %d sites.", type(self).__name__, self.spec.privacy.mechanism, len(self.spec.budgets))

    def observe(self, validation: Scores) -> None:
        """Hear a round's scores on the server's public data."""

    def observe_sites(self, scores: Mapping[str, Scores]) -> None:
        """Hear the scores that the sites released after a round."""

    def server_noise(self) -> ServerNoise | None:
        """What the server adds, under a strategy that adds noise there."""
        return None

    def state(self) -> tuple[StrategyState, Weights]:
        optimizer = self._optimizer
        members = {
            name: each.model_copy(update={"account": self.accounts[name]}) for name, each in self.members.items()
        }
        state = StrategyState(
            noise_factor=self.noise_factor,
            server_steps=optimizer.steps,
            retired=sorted(self.retired),
            members={} if self._simulated else members,
            adapter_share=self.stages.adapter_share if self.stages else None,
            calibration=self.calibration,
        )
        staged = self.stages.state if self.stages else {}
        return state, optimizer.moments | {_STAGES + key: value for key, value in staged.items()}

    def restore(self, state: StrategyState, tensors: Weights) -> None:
        self.noise_factor, self.retired = state.noise_factor, set(state.retired)
        self._known, self.calibration = state.members, state.calibration
        moments = {key: value for key, value in tensors.items() if not key.startswith(_STAGES)}
        self._optimizer = ServerOptimizer(self.spec.server, state.server_steps, moments)
        if self.stages:
            self.stages.adapter_share = state.adapter_share
            self.stages.state = {key.removeprefix(_STAGES): tensors[key] for key in tensors.keys() - moments.keys()}

    def _check(self, spec: JobSpec) -> None:
        own = type(self).__name__
        if mechanism_of(spec).trusts_server and not self.adds_noise:
            raise InputError(f"Under `powerdp` the sites add no noise, and {own} adds none either. Use PowerDP.")
        if not mechanism_of(spec).trusts_server and self.adds_noise:
            raise InputError(f'{own} is for mechanism = "powerdp". Set that, or use FedPower.')
        # The plain average can serve any other spec: scales and feedback are the sites' business.
        if self.name != "fedavg" and (reason := conflict(self.name, spec, None)):
            raise InputError(f"The job does not suit {own}: {reason}")

    def _averaged(self, weights: Weights, updates: Sequence[Update]) -> Weights:
        return self._optimizer.apply(weights, mean_update(updates, self.architecture.head_tensors))

    def _request(self, **fields: Any) -> Request:
        backbone, share = enrolment.backbone_of(self.members), self.stages.adapter_share if self.stages else None
        return Request(run=self.run, spec=self.spec, backbone=backbone, adapter_share=share, **fields)

    def _ask(
        self, grid: Grid, kind: str, names: Sequence[str], weights: Weights, *, whole: bool, **fields: Any
    ) -> list[Message]:
        weights, seeded_a = what_to_send(self.spec, self.architecture, weights, whole=whole)
        calibration = None if kind == MessageType.TRAIN else self.calibration
        request = self._request(noise_factor=self.noise_factor, seeded_a=seeded_a, calibration=calibration, **fields)
        return self.roster.messages(grid, kind, request, names, weights)

    def _exchange(self, grid: Grid, messages: Sequence[Message], timeout: float) -> list[Message]:
        """The replies to these messages, or under a secure sum those to its last attempt."""
        replies = send(grid, messages, timeout)
        while self.spec.server.secure_sum and messages and messages[0].metadata.message_type == MessageType.TRAIN:
            sites, updates, again = self._read_updates(self._round, replies)
            if not again:
                break
            self._abandoned = sites | _lost(sites, updates.keys() - again)
            messages = self._ask_to_train(grid, again, self._cohorts.again(again))
            replies = send(grid, messages, timeout)
        return replies

    def _conclude(self, round_: int, replies: Iterable[Message]) -> RoundResult:
        sites, updates, again = self._read_updates(round_, replies)
        usable, weights = list(updates.values()), None
        if again is not None:
            sites, usable = sites | _lost(sites, updates), []
        elif self.stages and usable:
            sums = {name: update.change for name, update in updates.items()}
            self._weights = with_fitted_a(self.stages, self._weights, sums)
            known = (sites, self.members, self.accounts, self.noise_factor)
            change = change_from_releases(self.stages, round_, self._weights, sums, *known)
            self.calibration = self.stages.calibration
            size, supervised = sum(update.size for update in usable), [True] * len(self.spec.outputs)
            if change and self.stages.stage(round_) == "calibration":
                # A calibration is no step, so the server's optimizer must not scale it.
                weights, change = {name: value + change[name] for name, value in self._weights.items()}, None
            usable = [Update(change, size, supervised)] if change else []
        elif self.spec.server.secure_sum:
            usable = [masked.unmask(usable, self._update_shapes, self.architecture.head_tensors)]
        for name, result in sites.items():
            if result.dropped:
                log.warning("Round %d goes without site '%s': %s.", round_, name, result.dropped)
        weights = self.combine(round_, self._weights, usable) if usable else weights
        return RoundResult(weights and {name: np.ascontiguousarray(value) for name, value in weights.items()}, sites)

    def _read_updates(
        self, round_: int, replies: Iterable[Message]
    ) -> tuple[dict[str, SiteRound], dict[str, Update], list[str] | None]:
        """What each site did, the usable updates, and for an incomplete secure sum the sites to ask again, if any."""
        outcomes = self.roster.read(replies)
        sites = self._abandoned | {name: self._take(name, outcome) for name, outcome in outcomes.items()}
        updates = {
            name: Update(outcome.tensors, member.size, [label in member.labels for label in self.spec.outputs])
            for name, outcome in outcomes.items()
            if (sites[name].steps or self.stages) and not sites[name].dropped and (member := self.members[name])
        }
        rules = {name: each.answer.rule for name, each in outcomes.items() if isinstance(each.answer, Refused)}
        # Both of these follow when the round was masked before the run was resumed.
        if ONE_ATTEMPT in rules.values():
            return sites, updates, []
        if (used := [name for name, rule in rules.items() if rule == LABEL_USED]) and self._cohorts.may_repeat():
            return sites, updates, willing(self.members, [*updates, *used])
        # A site whose budget is spent has left in good order, and no longer counts.
        quorum = self._quorum(len(updates) + sum(bool(site.dropped) for site in sites.values()))
        if len(updates) < quorum:
            raise RunError(f"Round {round_} has {len(updates)} usable updates and needs {quorum}. {reasons(sites)}")
        if not self.spec.server.secure_sum or (updates and updates.keys() == self._cohorts.attempt.cohort.keys()):
            return sites, updates, None
        return sites, updates, self._cohorts.remaining(round_, list(updates), sites)

    def _read_scores(self, round_: int, replies: Iterable[Message]) -> dict[str, Scores]:
        scores = {}
        for name, outcome in self.roster.read(replies).items():
            if isinstance(outcome.answer, Evaluated):
                scores[name] = outcome.answer.scores
                self.accounts[name] = outcome.answer.account or self.accounts[name]
            else:
                log.warning("Round %d has no score from site '%s': %s.", round_, name, outcome.fault)
        if scores and round_ > 0:
            self.observe_sites(scores)
        return scores

    def _take(self, name: str, outcome: Outcome) -> SiteRound:
        answer, earlier = outcome.answer, self._abandoned.get(name, SiteRound())
        down, up = earlier.bytes_down + self.roster.bytes_sent(name), earlier.bytes_up + outcome.tensor_bytes
        if not isinstance(answer, Trained):
            return SiteRound(dropped=outcome.fault, bytes_down=down, bytes_up=up)
        self.accounts[name] = answer.account or self.accounts[name]
        if answer.retired:
            self.retired.add(name)
        return SiteRound(
            steps=answer.steps,
            dropped=self._fault_in(outcome.tensors) if answer.steps or self.stages or not answer.retired else None,
            retired=answer.retired,
            budget_used=answer.account.budget_used if answer.account else None,
            bytes_down=down,
            bytes_up=up,
        )

    def _fault_in(self, change: Weights) -> str | None:
        if self.stages:
            return fault_in_release(self.stages, self._round, self._weights, change)
        if self.spec.server.secure_sum:
            return masked.misshapen(change, self._update_shapes, len(self.spec.outputs))
        return mismatch(change, self._update_shapes) or implausible(change)

    def _ask_to_train(self, grid: Grid, names: Sequence[str], attempt: Attempt | None = None) -> list[Message]:
        weights = self.stages.to_train(self._round, self._weights) if self.stages else self._weights
        whole = not self.stages or self.stages.stage(self._round) == "adapters"
        return self._ask(grid, MessageType.TRAIN, names, weights, whole=whole, round=self._round, attempt=attempt)

    def _takes_part(self, name: str) -> bool:
        """Under shared noise, a site whose budget is spent still adds its share."""
        return name not in self.retired or mechanism_of(self.spec).shares_noise

    def _quorum(self, able: int) -> int:
        return min(self.spec.server.quorum or able // 2 + 1, able)


def _lost(sites: Mapping[str, SiteRound], names: Iterable[str]) -> dict[str, SiteRound]:
    lost = {"dropped": "another site left the secure sum, which could not be repeated with this one"}
    return {name: sites[name].model_copy(update=lost) for name in names}
