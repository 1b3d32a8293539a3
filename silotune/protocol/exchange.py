"""Sending messages, matching the replies to them, and making sense of each."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from silotune.io.logs import printable
from silotune.protocol import polling, wire
from silotune.protocol.update import DIVERGED, any_diverged
from silotune.schema.messages import Answer, Failed, Refused, Reply
from silotune.schema.run import SiteRound
from silotune.training.architecture import Weights

Key = TypeVar("Key", bound=Hashable)

# Seconds between two looks at which nodes are online, each of which costs the SuperLink a call.
_NODE_CHECK = 1.0


@dataclass(frozen=True)
class Outcome:
    answer: Answer | None = None
    tensors: Weights = field(default_factory=dict)
    tensor_bytes: int = 0
    charges: int = 0
    fault: str = "it sent the wrong kind of reply"
    """What to say if `answer` is not what was asked for."""


OFFLINE = Outcome(fault="it is offline")


def send(grid: Grid, messages: Sequence[Message], timeout: float) -> list[Message]:
    """As `Grid.send_and_receive`, which waits out the timeout for a node that restarted and so lost its message."""
    if not messages:
        return []
    started = _start_times(grid)
    if not any(started.values()):
        return list(grid.send_and_receive(messages, timeout=timeout))
    keys = zip(grid.push_messages(messages), messages, strict=False)
    pending = {key: message.metadata.dst_node_id for key, message in keys if key}
    began = checked = time.monotonic()
    replies, call = [], 0.0
    while pending and (waited := time.monotonic() - began) < timeout:
        time.sleep(polling.pause(waited, call))
        gone = set()
        if (asked := time.monotonic()) - checked >= _NODE_CHECK:
            # Before the pull, so that the reply of a node that answered and then left is not lost.
            now, checked = _start_times(grid), asked
            gone = {node for node in pending.values() if node not in now or now[node] != started.get(node)}
        pulled = list(grid.pull_messages(list(pending)))
        # A pull that brings replies is slow because of their size, which says nothing of the SuperLink's load.
        call = 0.0 if pulled else time.monotonic() - asked
        replies += [reply for reply in pulled if pending.pop(reply.metadata.reply_to_message_id, None) is not None]
        pending = {key: node for key, node in pending.items() if node not in gone}
    return replies


class RepeatingGrid:
    """A grid whose `send_and_receive` is `exchange`, which may send more than once."""

    def __init__(self, grid: Grid, exchange: Callable[[Grid, Sequence[Message], float], list[Message]]) -> None:
        self._grid, self._exchange = grid, exchange

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float) -> list[Message]:
        return self._exchange(self._grid, list(messages), timeout)


def outcomes(sent: Mapping[Key, Message], replies: Iterable[Message]) -> dict[Key, Outcome]:
    # When a node dies, the error comes from the SuperLink's own node id, so only the message id identifies the site.
    received = {reply.metadata.reply_to_message_id: reply for reply in replies}
    return {key: _read(received.get(message.metadata.message_id)) for key, message in sent.items()}


def reasons(report: Mapping[str, SiteRound]) -> str:
    """Why the first few of a round's dropouts dropped out."""
    said = [f"Site '{name}': {site.dropped}." for name, site in report.items() if site.dropped][:3]
    return " ".join([*said, DIVERGED] if any_diverged(report.values()) else said)


def _start_times(grid: Grid) -> dict[int, str]:
    """Of the nodes that are online. A grid with no SuperLink behind it gives no times."""
    return {node.node_id: node.last_activated_at for node in grid.get_nodes()}


def _read(message: Message | None) -> Outcome:
    if message is None:
        return Outcome(fault="it did not answer in time, or its node stopped")
    if message.has_error():
        return Outcome(fault=f"its node failed, with Flower's error code {message.error.code}")
    try:
        reply, tensors = wire.unpack(message.content, Reply)
    except ValueError:
        return Outcome(fault="its reply is malformed, or from another version of Silotune")
    answer, charges = reply.answer, reply.charges
    if isinstance(answer, Refused):
        text = printable(f"{answer.rule}: {answer.reason}")[:500].rstrip(".")
        return Outcome(answer, charges=charges, fault=f"it refused under the rule {text}")
    if isinstance(answer, Failed):
        return Outcome(answer, charges=charges, fault="it failed; the cause is in the site's own log")
    return Outcome(answer, tensors, wire.tensor_bytes(message.content), charges)
