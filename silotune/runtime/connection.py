"""A site's node, online at the SuperLink. It takes messages and sends replies, and never asks for a run's bundle."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable import inflatable_protobuf_utils as objects
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError, pull_and_inflate_object_from_tree, push_objects
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

from silotune.io.logs import trace
from silotune.protocol import polling
from silotune.runtime.control import key_bytes
from silotune.runtime.fleet import fleet_client
from silotune.runtime.folding import fold, unfold
from silotune.runtime.session import Session
from silotune.schema.deployment import WorkerReport
from silotune.schema.site import Connection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """The fleet API's calls, each of which is tried again until the SuperLink answers it."""

    id: int
    receive: Callable[[], tuple[Message, ObjectTree] | None]
    send: Callable[[Message, ObjectTree, float], tuple[set[str], str]]
    pull_object: Callable[[int, str], bytes]
    push_object: Callable[[int, str, str, bytes], None]
    confirm: Callable[[int, str], None]

    def serve(self, answer: Callable[[Message], Message]) -> None:
        """One message at a time, for ever."""
        while True:
            bare, tree = self._next()
            TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, bare.metadata.run_id, self.id
            try:
                message = self._whole(bare, tree)
                marked = message.has_content() and unfold(message.content)
                reply = answer(message)
                if marked:
                    reply.content = fold(reply.content, understood=True)
                self._reply(reply)
            except RunNotRunningException:
                log.info("The run has ended, so its message goes unanswered.")
            except ObjectPushError:
                log.warning("The SuperLink no longer waits for the reply.")
            except httpx.HTTPError as error:
                log.warning("The SuperLink refused a part of a message: %s", type(error).__name__)

    def _next(self) -> tuple[Message, ObjectTree]:
        began = asked = time.monotonic()
        while not (found := self.receive()):
            now = time.monotonic()
            time.sleep(polling.pause(now - began, now - asked))
            asked = time.monotonic()
        return found

    def _whole(self, bare: Message, tree: ObjectTree) -> Message:
        """The message with its content; or without, and so to be refused, if that is malformed."""
        run = bare.metadata.run_id
        pull, confirm = partial(self.pull_object, run), partial(self.confirm, run)
        try:
            # A message is announced a moment before its content is there.
            message = pull_and_inflate_object_from_tree(
                tree, pull, confirm, return_type=Message, initial_backoff=polling.SHORTEST
            )
        except (httpx.HTTPError, RunNotRunningException):
            raise
        except Exception as error:
            log.warning("A message's content cannot be read: %s", trace(error))
            return bare
        message.metadata.__dict__["_message_id"] = tree.object_id
        return message

    def _reply(self, reply: Message) -> None:
        with no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            # A stock SuperNode reports how long the answer took, which the site's log does not hold.
            wanted, session = self.send(reply, get_object_tree(reply), 0.0)
            push = partial(self.push_object, reply.metadata.run_id, session)
            push_objects(get_all_nested_objects(reply), push, object_ids_to_push=wanted)


@contextmanager
def online(
    connection: Connection, ca: Path, key: EllipticCurvePrivateKey, report: Callable[[WorkerReport], None]
) -> Iterator[Node]:
    """Waits until the SuperLink lets the node in. `report` hears of each heartbeat, and of each call that fails."""
    with fleet_client(connection, ca, key, timeout=30) as client:
        session = Session(client, connection.address, report)

        def pull(run: int, name: str) -> bytes:
            call = partial(session.call, client.PullObject)
            return objects.make_pull_object_fn_protobuf(call, session.node, run)(name)

        def push(run: int, push_session: str, name: str, content: bytes) -> None:
            objects.make_push_object_fn_protobuf(session.push_object, session.node, run, push_session)(name, content)

        def confirm(run: int, name: str) -> None:
            call = partial(session.call, client.ConfirmMessageReceived)
            objects.make_confirm_message_received_fn_protobuf(call, session.node, run)(name)

        with session.online(key_bytes(key.public_key())):
            yield Node(session.node.node_id, session.receive, session.send, pull, push, confirm)
