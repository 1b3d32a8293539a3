"""Federated averaging over Silotune's sites, as a Flower strategy."""

import logging
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from silotune.eval.fairness import spreads
from silotune.schema import settings
from silotune.schema.combinations import conflict
from silotune.schema.errors import InputError, RunError
from silotune.schema.messages import Account, Evaluated, Request, Trained
from silotune.schema.metrics import Scores
from silotune.schema.run import ServerNoise, SiteRound, StrategyState
from silotune.schema.spec import JobSpec
from silotune.strategies import roster, wire
from silotune.strategies.averaging import ServerOptimizer, Update, mean_update
from silotune.strategies.exchange import Outcome, outcomes
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import a_matrices, digest_of, initial_weights, mismatch, shapes_of

log = logging.getLogger(__name__)

# No adapter's weight moves this far in a round, and a change that does would overflow whatever used it.
_LARGEST_CHANGE = 1e4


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
        self._update_shapes = shapes_of(self.architecture, self.spec.trains_a)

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
        weights = self.combine(server_round, self._weights, updates) if updates else None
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

    def server_noise(self) -> ServerNoise | None:
        """What the server adds, under a strategy that adds noise there."""
        return None

    def state(self) -> tuple[StrategyState, Weights]:
        optimizer = self._optimizer
        state = StrategyState(
            noise_factor=self.noise_factor, server_steps=optimizer.steps, retired=sorted(self.retired)
        )
        return state, optimizer.moments

    def restore(self, state: StrategyState, tensors: Weights) -> None:
        self.noise_factor, self.retired = state.noise_factor, set(state.retired)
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
        head = {slot.name for slot in self.architecture.slots if slot.kind == "head"}
        return self._optimizer.apply(weights, mean_update(updates, head))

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

    def _ask(self, kind: str, names: list[str], round_: int, arrays: ArrayRecord, final: bool = False) -> list[Message]:
        arrays, seeded_a = self._without_seeded_a(arrays)
        request = Request(
            run=self.run, spec=self.spec, round=round_, noise_factor=self.noise_factor, final=final, seeded_a=seeded_a
        )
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
        if fault := mismatch(change, self._update_shapes):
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
