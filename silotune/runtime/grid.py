"""A Flower Grid whose nodes are calls to a ClientApp in this process."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = 1
_FIRST_NODE = SUPERLINK_NODE_ID + 1


class LocalGrid(Grid):
    """Each node has a site file, as a real SuperNode has. Use it inside `identity()`."""

    def __init__(self, client: ClientApp, site_files: Sequence[Path] = ()) -> None:
        self.site_files = list(site_files)
        self._client = client
        self._run = Run.create_empty(RUN_ID)
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return range(_FIRST_NODE, _FIRST_NODE + len(self.site_files))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = list(self.send_and_receive(messages))
        self._replies |= {reply.metadata.reply_to_message_id: reply for reply in replies}
        return [reply.metadata.reply_to_message_id for reply in replies]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        """Real sites work side by side, so each gets the whole timeout. A late reply is lost, as it would be."""
        replies = []
        for message in messages:
            began, node = time.monotonic(), message.metadata.dst_node_id
            message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            # A reply cannot outlive its request, whose clock would otherwise run while the sites before it work.
            message.metadata.ttl = 1e9
            config = {"site": str(self.site_files[node - _FIRST_NODE])}
            reply = self._client(message, Context(RUN_ID, node, dict(config), RecordDict(), {}))
            if timeout is None or time.monotonic() - began <= timeout:
                replies.append(reply)
        return replies


@contextmanager
def identity() -> Iterator[None]:
    """Flower stamps each new message from process-wide fields that its own runtimes set."""
    before = TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, SUPERLINK_NODE_ID
    try:
        yield
    finally:
        TaskIdentity._task_id, TaskIdentity._run_id, TaskIdentity._node_id = before
