"""The ServerApp as a federation's coordinator runs it: the same app, over a grid that makes fewer calls."""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from flwr.app import Context, Message
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.superlink.grid import http_grid

from silotune.protocol import polling
from silotune.runtime.folding import fold, unfold
from silotune.server_app.app import app as server_app

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # A reply is announced a moment before its content is there. Flower's grid then waits a second, and has no setting.
    vars(http_grid)["pull_objects"] = partial(pull_objects, initial_backoff=polling.SHORTEST)
    server_app(cast(Grid, CoordinatorGrid(grid)), context)


class CoordinatorGrid:
    """Folds messages for the nodes that can unfold them. Its caller sees only unfolded ones."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._unfolding: set[int] = set()
        self._nodes: list[NodeInfo] = []
        self._listed = -math.inf

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def get_nodes(self) -> list[NodeInfo]:
        """A round begins by asking several times in a row, which one answer serves."""
        if time.monotonic() - self._listed >= polling.SHORTEST:
            self._nodes, self._listed = list(self._grid.get_nodes()), time.monotonic()
        return self._nodes

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        # Flower writes each message's id into it, so the caller's own messages must be the ones that are pushed.
        contents = [(message, message.content) for message in messages]
        try:
            for message, content in contents:
                message.content = fold(content, understood=message.metadata.dst_node_id in self._unfolding)
            return list(self._grid.push_messages([message for message, _ in contents]))
        finally:
            for message, content in contents:
                message.content = content

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        replies = list(self._grid.pull_messages(message_ids))
        for reply in replies:
            if reply.has_content() and unfold(reply.content):
                self._unfolding.add(reply.metadata.src_node_id)
            else:
                self._unfolding.discard(reply.metadata.src_node_id)
        return replies
