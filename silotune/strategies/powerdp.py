"""FedPower with PowerDP: the sites add no noise, and a trusted server adds it for them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from pydantic import TypeAdapter

from silotune.errors import InputError
from silotune.privacy.ledger import Ledger
from silotune.privacy.server_budget import ServerBudget, server_plan
from silotune.privacy.statement import server_noise
from silotune.protocol.update import Update
from silotune.schema.run import ServerNoise, SiteRound
from silotune.schema.spec import JobSpec
from silotune.strategies.fedavg import RoundResult, SiteFedAvg
from silotune.strategies.private_mean import clipped_mean, private_step
from silotune.training.architecture import Weights
from silotune.training.weights import digest_of_bytes, mismatch

_REPORT = "report"
_Report = TypeAdapter(dict[str, SiteRound])


class PowerDP(SiteFedAvg):
    """FedPower with the noise added at a trusted server, for a job with the mechanism `powerdp`.

    WHOEVER RUNS THIS SEES EVERY SITE'S UPDATE WITHOUT NOISE.

    `ledger` is the path of the server's own ledger. A new run makes it if need be. To go on with a run, pass the same
    `run` and `ledger`: a round that was released before is then replayed, and costs nothing.
    """

    name = "fedpower"
    adds_noise = True

    def __init__(
        self, spec: JobSpec, ledger: str | Path, *, run: str | None = None, simulated: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(spec, run=run, simulated=simulated)
        path = Path(ledger)
        try:
            self._ledger = Ledger.create(path) if run is None and not path.exists() else Ledger(path)
        except OSError as error:
            raise InputError(f"Cannot make the ledger {path}: {error.strerror}. Choose another place.") from None
        self._budget = ServerBudget(self._ledger, self.spec, self.run)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        messages = super().configure_train(server_round, arrays, config, grid)
        return [] if self._released(server_round) else messages

    def combine(self, server_round: int, weights: Weights, updates: Sequence[Update]) -> Weights | None:
        # The sites have paid for these updates to be released once. No later call may find them again.
        self.roster.forget()
        plan = self._budget.charge(server_round, self.accounts.values())
        if plan is None:
            self.retired = set(self.members)
            return None
        labels = [member.labels for member in self.members.values()]
        supervisors = [sum(label in held for held in labels) for label in self.spec.outputs]
        mean = clipped_mean(weights, updates, self._factors(), plan)
        return private_step(mean, plan, supervisors, self.spec.server.learning_rate or 1.0)

    def server_noise(self) -> ServerNoise:
        plan = server_plan(self.spec, self.accounts.values())
        return server_noise(plan, self.architecture.size, self._budget.events())

    def _conclude(self, round_: int, replies: Iterable[Message]) -> RoundResult:
        if stored := self._released(round_):
            weights = safetensors.numpy.load(stored)
            sites = _Report.validate_json(weights.pop(_REPORT).tobytes())
            self.retired |= {name for name, site in sites.items() if site.retired}
            return RoundResult(weights, sites)
        result = super()._conclude(round_, replies)
        if result.weights is not None:
            content = safetensors.numpy.save(
                result.weights | {_REPORT: np.frombuffer(_Report.dump_json(result.sites), np.uint8)}
            )
            self._ledger.store_reply(self.run, f"round {round_}", digest_of_bytes(self._weights), content)
        return result

    def _released(self, round_: int) -> bytes | None:
        return self._ledger.stored_reply(self.run, f"round {round_}", digest_of_bytes(self._weights))

    def _factors(self) -> dict[str, float]:
        """The clipping norm is of the change in the model's own weights, each over its noise scale."""
        architecture, factors = self.architecture, {}
        for slot in architecture.slots:
            scale = architecture.scale(slot, self.spec.privacy.scales)
            if slot.kind == "head":
                factors[slot.name] = 1 / scale
            else:
                factors[slot.module] = architecture.scaling / scale
        return factors

    def _fault_in(self, change: Weights) -> str | None:
        """A huge change is clipped like any other. Dropping it would tell everyone something about the site's data."""
        return mismatch(change, self._update_shapes)
