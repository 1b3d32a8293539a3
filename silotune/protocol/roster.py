"""A job's sites: which node each one is, who is online, and who trains in each round."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType
from flwr.serverapp import Grid

from silotune.errors import RunError
from silotune.privacy.mechanisms import mechanism_of
from silotune.protocol import wire
from silotune.protocol.exchange import OFFLINE, Outcome, outcomes, send
from silotune.protocol.records import Records
from silotune.schema.job import sites_per_round
from silotune.schema.messages import Enrolled, Refused, Request
from silotune.schema.spec import JobSpec
from silotune.training.architecture import Weights


@dataclass(frozen=True)
class Address:
    node: int
    simulated_site: str | None = None

    def message(self, kind: str, request: Request, arrays: ArrayRecord | None = None) -> Message:
        content = wire.pack(request.model_copy(update={"simulated_site": self.simulated_site}), arrays)
        ttl = request.spec.server.timeout
        return Message(content, self.node, kind, ttl=ttl, group_id=str(request.round))


class Roster:
    """`simulated` maps names to site files. The simulation engine's nodes are all alike, so any number of them serves
    any number of sites. A real node is the site under whose name its key was admitted, or else the one it says."""

    def __init__(self, spec: JobSpec, simulated: Mapping[str, str]) -> None:
        self.records = Records()
        self.strangers: list[str] = []
        """What went wrong at nodes that did not say which site they are."""
        self._spec, self._simulated = spec, simulated
        self._addresses: dict[str, Address] = {}
        self._request: Request | None = None
        self._sent: dict[str, Message] = {}
        self._asked: Sequence[str] = ()

    def online(self, grid: Grid) -> set[str]:
        """Of the sites whose nodes are known."""
        nodes = {node.node_id: node.name for node in grid.get_nodes()}
        if self._simulated and nodes and not self._addresses:
            places = zip(cycle(sorted(nodes)), self._simulated.items(), strict=False)
            self._addresses = {name: Address(node, path) for node, (name, path) in places}
        if not self._simulated:
            self._addresses |= {name: Address(node) for node, name in nodes.items() if name in self._spec.budgets}
        return {name for name, address in self._addresses.items() if address.node in nodes}

    def wait_for(self, grid: Grid, names: Collection[str], count: int, timeout: float) -> bool:
        """Until `count` of these sites are online, or could be among the nodes that have yet to say who they are."""
        deadline = time.monotonic() + timeout
        while len(self.online(grid) & {*names}) + len(self._nameless(grid)) < count:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.5)
        return True

    def query(self, grid: Grid, request: Request, names: Sequence[str]) -> dict[str, Outcome]:
        """Ask these sites whether they accept the job, which costs them nothing."""
        messages = self.messages(grid, MessageType.QUERY, request, names)
        unknown = self._nameless(grid) if {*names} - self._sent.keys() else []
        probes = {node: Address(node).message(MessageType.QUERY, request) for node in unknown}
        replies = send(grid, [*messages, *probes.values()], self._spec.server.timeout)
        found, self.strangers = self.read(replies), []
        for node, outcome in outcomes(probes, replies).items():
            name = outcome.answer.site if isinstance(outcome.answer, Enrolled | Refused) else None
            if name not in found:
                self.strangers.append(f"Node {node}: {outcome.fault}.")
            elif found[name] is not OFFLINE:
                raise RunError(f"Two nodes answer as the site '{name}'. Stop one of them.")
            else:
                found[name], self._addresses[name] = outcome, Address(node)
        for name, outcome in found.items():
            if isinstance(answer := outcome.answer, Enrolled) and answer.site != name:
                found[name] = Outcome(fault=f"its key was admitted as '{name}', and its site file says '{answer.site}'")
            elif isinstance(answer, Enrolled) and (answer.account is None) == mechanism_of(self._spec).accounted:
                found[name] = Outcome(fault="its account does not fit the job's mechanism")
        return found

    def messages(
        self, grid: Grid, kind: str, request: Request, names: Sequence[str], weights: Weights | None = None
    ) -> list[Message]:
        """One for each of these sites that is online. `read` takes the replies."""
        online = self.online(grid) if names else set()
        self._request, self._asked, self._sent = request, names, {}
        bundle = wire.bundle(weights) if weights is not None and online else None
        for name in filter(online.__contains__, names):
            own = request.model_copy(update={"witnessed": self.records.charges(name)})
            self._sent[name] = self._addresses[name].message(kind, own, bundle)
        return list(self._sent.values())

    def read(self, replies: Iterable[Message]) -> dict[str, Outcome]:
        found = outcomes(self._sent, replies)
        for name, outcome in found.items():
            assert self._request is not None
            self.records.note(name, outcome.charges, self._request, outcome.answer)
        return {name: found.get(name, OFFLINE) for name in self._asked}

    def bytes_sent(self, name: str) -> int:
        return wire.tensor_bytes(self._sent[name].content) if name in self._sent else 0

    def forget(self) -> None:
        """After this, `read` finds nothing in the last replies."""
        self._sent, self._asked = {}, ()

    def _nameless(self, grid: Grid) -> list[int]:
        known = {address.node for address in self._addresses.values()}
        nodes = () if self._simulated else grid.get_nodes()
        return sorted(node.node_id for node in nodes if not node.name and node.node_id not in known)


def scheduled(spec: JobSpec, names: Sequence[str], round_: int) -> list[str]:
    """The sites take turns in a seeded order. Unlike independent draws, that bounds how often each one trains, so
    its noise need only cover `spec.site_rounds` rounds."""
    count = sites_per_round(spec.server.fraction, len(names))
    order = np.random.default_rng(spec.seed).permutation(len(names))
    chosen = {int(order[turn % len(names)]) for turn in range((round_ - 1) * count, round_ * count)}
    return [name for index, name in enumerate(names) if index in chosen]
