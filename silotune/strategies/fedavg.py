"""Federated averaging over Silotune's sites, as a Flower strategy."""

import logging
import uuid
from collections.abc import Iterable, Mapping

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from silotune.eval.fairness import spreads
from silotune.schema.errors import RunError
from silotune.schema.messages import Account, Evaluated, Request, Trained
from silotune.schema.metrics import Scores
from silotune.schema.run import SiteRound, StrategyState
from silotune.schema.spec import JobSpec
from silotune.strategies import roster, wire
from silotune.strategies.averaging import ServerOptimizer, Update, mean_update
from silotune.strategies.exchange import Outcome, outcomes
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import initial_weights, mismatch, shapes_of

log = logging.getLogger(__name__)

# No adapter's weight moves this far in a round, and a change that does would overflow whatever used it.
_LARGEST_CHANGE = 1e4


class SiteFedAvg(Strategy):
    """Size-weighted averaging with a quorum and a check on every update. The sites run Silotune's ClientApp.

    `run` identifies the job in the sites' ledgers; pass the same one to go on with the same budget. `simulated` maps
    site names to site files, for nodes of Flower's simulation engine.
    """

    def __init__(self, spec: JobSpec, *, run: str | None = None, simulated: Mapping[str, str] | None = None) -> None:
        self.spec = spec
        self.run = run or uuid.uuid4().hex
        self.architecture = Architecture.of(spec)
        self.members: dict[str, roster.Member] = {}
        self.accounts: dict[str, Account | None] = {}
        self.retired: set[str] = set()
        self.noise_factor = 1.0
        self.report: dict[str, SiteRound] = {}
        """What each site did in the latest round."""
        self.scores: dict[str, Scores] = {}
        """What each site released in the latest evaluation."""
        self._simulated = simulated or {}
        self._optimizer = ServerOptimizer(spec.server)
        self._sent: dict[str, Message] = {}
        self._weights: Weights = {}

    def initial_arrays(self) -> ArrayRecord:
        return wire.to_record(initial_weights(self.architecture, self.spec.seed))

    def enrol(self, grid: Grid) -> None:
        """Done before the first round unless you call it sooner."""
        if not self.members:
            self.members = roster.enrol(grid, Request(run=self.run, spec=self.spec), self._simulated)
            self.accounts = {name: member.enrolled.account for name, member in self.members.items()}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.enrol(grid)
        self._weights = wire.to_weights(arrays)
        names = roster.scheduled(self.spec, list(self.members), server_round)
        return self._ask(MessageType.TRAIN, [name for name in names if name not in self.retired], server_round, arrays)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self.report, updates = {}, []
        for name, outcome in outcomes(self._sent, replies).items():
            self.report[name] = result = self._take(name, outcome)
            if result.dropped:
                log.warning("Round %d goes without site '%s': %s.", server_round, name, result.dropped)
            elif result.steps:
                enrolled = self.members[name].enrolled
                updates.append(Update(outcome.tensors, enrolled.size, [x in enrolled.labels for x in self.spec.labels]))
        self._check_quorum(server_round, len(updates))
        metrics = MetricRecord({"sites": len(updates), "noise-factor": self.noise_factor})
        if not updates:
            return None, metrics
        head = {slot.name for slot in self.architecture.slots if slot.kind == "head"}
        return wire.to_record(self._optimizer.apply(self._weights, mean_update(updates, head))), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        every = self.spec.server.evaluate_every
        final = bool(config.get("final")) or server_round == self.spec.rounds
        due = final or (every and server_round % every == 0)
        names = [name for name, member in self.members.items() if due and member.enrolled.evaluates]
        return self._ask(MessageType.EVALUATE, names, server_round, arrays, final)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        self.scores = {}
        for name, outcome in outcomes(self._sent, replies).items():
            if isinstance(outcome.answer, Evaluated):
                self.scores[name] = outcome.answer.scores
                self.accounts[name] = outcome.answer.account or self.accounts[name]
            else:
                log.warning("Round %d has no score from site '%s': %s.", server_round, name, outcome.fault)
        return MetricRecord({metric: spread.mean for metric, spread in spreads(self.scores).items()}) or None

    def summary(self) -> None:
        log.info("%s with %s over %d sites.", type(self).__name__, self.spec.privacy.mechanism, len(self.spec.budgets))

    def observe(self, validation: Scores) -> None:
        """Hear a round's scores on the server's public data."""

    def state(self) -> tuple[StrategyState, Weights]:
        optimizer = self._optimizer
        state = StrategyState(
            noise_factor=self.noise_factor, server_steps=optimizer.steps, retired=sorted(self.retired)
        )
        return state, optimizer.moments

    def restore(self, state: StrategyState, tensors: Weights) -> None:
        self.noise_factor, self.retired = state.noise_factor, set(state.retired)
        self._optimizer = ServerOptimizer(self.spec.server, state.server_steps, tensors)

    def _ask(self, kind: str, names: list[str], round_: int, arrays: ArrayRecord, final: bool = False) -> list[Message]:
        request = Request(run=self.run, spec=self.spec, round=round_, noise_factor=self.noise_factor, final=final)
        self._sent = {name: self.members[name].address.message(kind, request, arrays) for name in names}
        return list(self._sent.values())

    def _take(self, name: str, outcome: Outcome) -> SiteRound:
        answer, sent = outcome.answer, wire.tensor_bytes(self._sent[name].content)
        if not isinstance(answer, Trained):
            return SiteRound(dropped=outcome.fault, bytes_down=sent)
        self.accounts[name] = answer.account or self.accounts[name]
        if answer.retired:
            self.retired.add(name)
        return SiteRound(
            steps=answer.steps,
            dropped=self._fault_in(outcome.tensors) if answer.steps or not answer.retired else None,
            retired=answer.retired,
            budget_used=answer.account.budget_used if answer.account else None,
            bytes_down=sent,
            bytes_up=outcome.tensor_bytes,
        )

    def _fault_in(self, change: Weights) -> str | None:
        if fault := mismatch(change, shapes_of(self.architecture)):
            return fault
        huge = any(np.abs(value).max() > _LARGEST_CHANGE for value in change.values())
        return f"it moved a weight by more than {_LARGEST_CHANGE:g}" if huge else None

    def _check_quorum(self, round_: int, usable: int) -> None:
        """A site whose budget is spent has left in good order, and no longer counts."""
        faults = {name: result.dropped for name, result in self.report.items() if result.dropped}
        able = usable + len(faults)
        quorum = min(self.spec.server.quorum or able // 2 + 1, able)
        if usable < quorum:
            reasons = " ".join(f"Site '{name}': {fault}." for name, fault in list(faults.items())[:3])
            raise RunError(f"Round {round_} has {usable} usable updates and needs {quorum}. {reasons}")
