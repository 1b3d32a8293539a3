"""Finding the job's sites among the nodes, and choosing who trains in each round."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType
from flwr.serverapp import Grid

from silotune.schema.errors import InputError, RunError
from silotune.schema.job import sites_per_round
from silotune.schema.messages import Enrolled, Refused, Request
from silotune.schema.spec import JobSpec
from silotune.strategies import wire
from silotune.strategies.exchange import outcomes


@dataclass(frozen=True)
class Address:
    node: int
    simulated_site: str | None = None

    def message(self, kind: str, request: Request, arrays: ArrayRecord | None = None) -> Message:
        content = wire.pack(request.model_copy(update={"simulated_site": self.simulated_site}), arrays)
        ttl = request.spec.server.timeout
        return Message(content, self.node, kind, ttl=ttl, group_id=str(request.round))


@dataclass(frozen=True)
class Member:
    address: Address
    enrolled: Enrolled


def enrol(grid: Grid, request: Request, simulated: Mapping[str, str]) -> dict[str, Member]:
    """Ask every site whether it accepts the job, which costs it nothing. A job starts only with all of its sites.

    `simulated` maps names to site files. The simulation engine's nodes are all alike, so any number of them serves
    any number of sites.
    """
    spec = request.spec
    nodes = _wait_for_nodes(grid, 1 if simulated else len(spec.budgets), spec.server.timeout)
    if simulated:
        addresses = [Address(node, path) for node, path in zip(cycle(nodes), simulated.values(), strict=False)]
    else:
        addresses = [Address(node) for node in nodes]
    sent = {address: address.message(MessageType.QUERY, request) for address in addresses}
    members: dict[str, Member] = {}
    faults = []
    for address, outcome in outcomes(sent, grid.send_and_receive(sent.values(), timeout=spec.server.timeout)).items():
        answer = outcome.answer
        if isinstance(answer, Refused) and answer.site in spec.budgets:
            raise InputError(f"Site '{answer.site}' will not take the job: {outcome.fault}.")
        if not isinstance(answer, Enrolled):
            faults.append(f" Node {address.node}: {outcome.fault}.")
        elif answer.site in members:
            raise RunError(f"Two nodes answer as the site '{answer.site}'. Stop one of them.")
        elif (answer.account is None) == spec.privacy.accounted:
            faults.append(f" Node {address.node}: its account does not fit the job's mechanism.")
        else:
            members[answer.site] = Member(address, answer)
    if missing := [name for name in spec.budgets if name not in members]:
        raise RunError(f"No node answered for {', '.join(missing)}.{''.join(faults[:3])}")
    return {name: members[name] for name in spec.budgets}


def scheduled(spec: JobSpec, names: Sequence[str], round_: int) -> list[str]:
    """The sites take turns in a seeded order. Unlike independent draws, that bounds how often each one trains, so
    its noise need only cover `spec.site_rounds` rounds."""
    count = sites_per_round(spec.server.fraction, len(names))
    order = np.random.default_rng(spec.seed).permutation(len(names))
    chosen = {int(order[turn % len(names)]) for turn in range((round_ - 1) * count, round_ * count)}
    return [name for index, name in enumerate(names) if index in chosen]


def _wait_for_nodes(grid: Grid, count: int, timeout: float) -> list[int]:
    deadline = time.monotonic() + timeout
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise RunError(f"Only {len(nodes)} of {count} nodes connected in {timeout:g} s. Start the others.")
        time.sleep(0.2)
    return nodes
