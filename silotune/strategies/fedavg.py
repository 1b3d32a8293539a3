"""Federated averaging over Silotune's sites, as a Flower strategy."""

import logging
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from silotune.errors import InputError, RunError
from silotune.eval.fairness import spreads
from silotune.protocol import enrolment, masked, wire
from silotune.protocol.cohorts import Cohorts, willing
from silotune.protocol.exchange import Outcome, reasons, send
from silotune.protocol.roster import Roster, scheduled
from silotune.protocol.update import Update, implausible
from silotune.schema import settings
from silotune.schema.combinations import conflict
from silotune.schema.messages import (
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
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import a_matrices, digest_of, initial_weights, mismatch, shapes_of

log = logging.getLogger(__name__)


class SiteFedAvg(Strategy):
    """Size-weighted averaging with a quorum and a check on every update. The sites run Silotune's ClientApp.

    `run` identifies the job in the sites' ledgers; pass the same one to go on with the same budget. `simulated` maps
    site names to site files, for nodes of Flower's simulation engine.
    """

    name: ClassVar[settings.Strategy] = "fedavg"
    adds_noise: ClassVar[bool] = False

    def __init__(self, spec: JobSpec, *, run: str | None = None, simulated: Mapping[str, str] | None = None) -> None:
        self._check(spec)
        self.spec = spec.model_copy(update={"trains_a": self.name not in settings.FROZEN_A})
        self.run = run or uuid.uuid4().hex
        self.architecture = Architecture.of(spec)
        self.roster = Roster(self.spec, simulated or {})
        self.members: dict[str, Enrolled] = {}
        self.accounts: dict[str, Account | None] = {}
        self.retired: set[str] = set()
        self.noise_factor = 1.0
        self.report: dict[str, SiteRound] = {}
        """What each site did in the latest round."""
        self.scores: dict[str, Scores] = {}
        """What each site released in the latest evaluation."""
        self._simulated = bool(simulated)
        self._known: Mapping[str, Enrolled] = {}
        self._grid: Grid | None = None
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

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.enrol(grid)
        self._grid, self._weights = grid, wire.to_weights(arrays)
        names = [name for name in scheduled(self.spec, list(self.members), server_round) if name not in self.retired]
        least = max([self._quorum(len(names)), *(self.members[name].min_cohort or 0 for name in names)])
        self.roster.wait_for(grid, names, min(least, len(names)), self.spec.server.timeout)
        if self.spec.server.secure_sum:
            return self._ask_to_mask(
                grid, server_round, self._cohorts.first(grid, self._request(), names, self.members)
            )
        return self._ask(grid, MessageType.TRAIN, names, arrays, round=server_round)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self.report = {}
        outcomes = self.roster.read(replies)
        updates = self._updates(outcomes)
        if any(isinstance(each.answer, Refused) and each.answer.rule == ONE_ATTEMPT for each in outcomes.values()):
            # The round was masked for another cohort before the run was resumed.
            usable = self._lose(updates)
        elif self.spec.server.secure_sum:
            usable = self._summed(server_round, updates)
        else:
            self._check_quorum(server_round, len(updates))
            usable = list(updates.values())
        for name, result in self.report.items():
            if result.dropped:
                log.warning("Round %d goes without site '%s': %s.", server_round, name, result.dropped)
        weights = self.combine(server_round, self._weights, usable) if usable else None
        return None if weights is None else wire.to_record(weights), self._round_metrics()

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
        return self._ask(grid, MessageType.EVALUATE, names, arrays, round=server_round, final=final)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        self.scores = {}
        for name, outcome in self.roster.read(replies).items():
            if isinstance(outcome.answer, Evaluated):
                self.scores[name] = outcome.answer.scores
                self.accounts[name] = outcome.answer.account or self.accounts[name]
            else:
                log.warning("Round %d has no score from site '%s': %s.", server_round, name, outcome.fault)
        return MetricRecord({metric: spread.mean for metric, spread in spreads(self.scores).items()}) or None

    def deliver(self, grid: Grid, arrays: ArrayRecord, names: Sequence[str] | None = None) -> list[str]:
        """Send the final weights to these sites, or to all. Returns those that did not take them."""
        self.enrol(grid)
        kind, missed = f"{MessageType.QUERY}.{wire.DELIVER}", []
        messages = self._ask(grid, kind, list(self.members) if names is None else names, arrays)
        for name, outcome in self.roster.read(send(grid, messages, self.spec.server.timeout)).items():
            if not isinstance(outcome.answer, Received):
                log.warning("Site '%s' has not got the adapter: %s.", name, outcome.fault)
                missed.append(name)
        return missed

    def is_over(self) -> str | None:
        """Why no further round can be trained, if none can."""
        able = {name: member for name, member in self.members.items() if name not in self.retired}
        if not able:
            return "every site has spent its budget"
        if self.spec.server.secure_sum and not willing(able, list(able)):
            return "too few sites have budget left for a secure sum"
        return None

    def summary(self) -> None:
        log.info("%s with %s over %d sites.", type(self).__name__, self.spec.privacy.mechanism, len(self.spec.budgets))

    def observe(self, validation: Scores) -> None:
        """Hear a round's scores on the server's public data."""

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
        )
        return state, optimizer.moments

    def restore(self, state: StrategyState, tensors: Weights) -> None:
        self.noise_factor, self.retired = state.noise_factor, set(state.retired)
        self._known = state.members
        self._optimizer = ServerOptimizer(self.spec.server, state.server_steps, tensors)

    def _check(self, spec: JobSpec) -> None:
        own = type(self).__name__
        if spec.privacy.mechanism == "powerdp" and not self.adds_noise:
            raise InputError(f"Under `powerdp` the sites add no noise, and {own} adds none either. Use PowerDP.")
        if spec.privacy.mechanism != "powerdp" and self.adds_noise:
            raise InputError(f'{own} is for mechanism = "powerdp". Set that, or use FedPower.')
        # The plain average can serve any other spec: scales and feedback are the sites' business.
        if self.name != "fedavg" and (reason := conflict(self.name, spec, None)):
            raise InputError(f"The job does not suit {own}: {reason}")

    def _averaged(self, weights: Weights, updates: Sequence[Update]) -> Weights:
        return self._optimizer.apply(weights, mean_update(updates, self.architecture.head_tensors))

    def _round_metrics(self) -> MetricRecord:
        used = sum(bool(site.steps and not site.dropped) for site in self.report.values())
        return MetricRecord({"sites": used, "noise-factor": self.noise_factor})

    def _without_seeded_a(self, arrays: ArrayRecord) -> tuple[ArrayRecord, str | None]:
        """An A that is still as the seed drew it need not be sent."""
        if self.spec.trains_a:
            return arrays, None
        architecture = self.architecture
        seeded = a_matrices(architecture, initial_weights(architecture, self.spec.seed))
        if digest_of(seeded) != digest_of(a_matrices(architecture, wire.to_weights(arrays))):
            return arrays, None
        return ArrayRecord({name: array for name, array in arrays.items() if name not in seeded}), digest_of(seeded)

    def _request(self, **fields: Any) -> Request:
        return Request(run=self.run, spec=self.spec, backbone=enrolment.backbone_of(self.members), **fields)

    def _ask(self, grid: Grid, kind: str, names: Sequence[str], arrays: ArrayRecord, **fields: Any) -> list[Message]:
        arrays, seeded_a = self._without_seeded_a(arrays)
        request = self._request(noise_factor=self.noise_factor, seeded_a=seeded_a, **fields)
        return self.roster.messages(grid, kind, request, names, arrays)

    def _updates(self, outcomes: Mapping[str, Outcome]) -> dict[str, Update]:
        """Those that are usable. Every outcome goes into `report`."""
        updates = {}
        for name, outcome in outcomes.items():
            self.report[name] = result = self._take(name, outcome)
            if result.steps and not result.dropped:
                member = self.members[name]
                updates[name] = Update(outcome.tensors, member.size, [x in member.labels for x in self.spec.labels])
        return updates

    def _take(self, name: str, outcome: Outcome) -> SiteRound:
        answer, earlier = outcome.answer, self.report.get(name, SiteRound())
        down, up = earlier.bytes_down + self.roster.bytes_sent(name), earlier.bytes_up + outcome.tensor_bytes
        if not isinstance(answer, Trained):
            return SiteRound(dropped=outcome.fault, bytes_down=down, bytes_up=up)
        self.accounts[name] = answer.account or self.accounts[name]
        if answer.retired:
            self.retired.add(name)
        return SiteRound(
            steps=answer.steps,
            dropped=self._fault_in(outcome.tensors) if answer.steps or not answer.retired else None,
            retired=answer.retired,
            budget_used=answer.account.budget_used if answer.account else None,
            bytes_down=down,
            bytes_up=up,
        )

    def _fault_in(self, change: Weights) -> str | None:
        if self.spec.server.secure_sum:
            return masked.misshapen(change, self._update_shapes, len(self.spec.labels))
        return mismatch(change, self._update_shapes) or implausible(change)

    def _ask_to_mask(self, grid: Grid, round_: int, attempt: Attempt) -> list[Message]:
        arrays = wire.to_record(self._weights)
        return self._ask(grid, MessageType.TRAIN, list(attempt.cohort), arrays, round=round_, attempt=attempt)

    def _summed(self, round_: int, updates: dict[str, Update]) -> list[Update]:
        """The round's secure sum as one update, after as many more attempts as dropouts call for."""
        assert self._grid is not None
        cohorts = self._cohorts
        self.report |= {name: SiteRound(dropped=fault) for name, fault in cohorts.left_out.items()}
        while True:
            self._check_quorum(round_, len(updates))
            if updates and updates.keys() == cohorts.attempt.cohort.keys():
                return [masked.unmask(list(updates.values()), self._update_shapes, self.architecture.head_tensors)]
            attempt = cohorts.again(round_, list(updates), self.report)
            if attempt is None:
                return self._lose(updates)
            self._lose(updates.keys() - attempt.cohort)
            messages = self._ask_to_mask(self._grid, round_, attempt)
            updates = self._updates(self.roster.read(send(self._grid, messages, self.spec.server.timeout)))

    def _lose(self, names: Iterable[str]) -> list[Update]:
        lost = {"dropped": "another site left the secure sum, which could not be repeated with this one"}
        self.report |= {name: self.report[name].model_copy(update=lost) for name in names}
        return []

    def _quorum(self, able: int) -> int:
        return min(self.spec.server.quorum or able // 2 + 1, able)

    def _check_quorum(self, round_: int, usable: int) -> None:
        """A site whose budget is spent has left in good order, and no longer counts."""
        quorum = self._quorum(usable + sum(bool(result.dropped) for result in self.report.values()))
        if usable < quorum:
            raise RunError(f"Round {round_} has {usable} usable updates and needs {quorum}. {reasons(self.report)}")
