"""A site's node, online at the SuperLink. It takes messages and sends replies, and never asks for a run's bundle."""

import logging
import os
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
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, no_object_id_recompute
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError, pull_and_inflate_object_from_tree, push_objects
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_connection import http_request_response

from silotune.io.logs import trace
from silotune.protocol import polling
from silotune.runtime.folding import fold, unfold

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """Flower's own calls, each of which is tried again for as long as the SuperLink cannot be reached."""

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
def online(address: str, ca: Path, key: EllipticCurvePrivateKey, *, always_proxied: bool) -> Iterator[Node]:
    """With `always_proxied`, `NO_PROXY` does not exempt this connection from the environment's proxy."""
    exempt = {name: os.environ.pop(name) for name in ("NO_PROXY", "no_proxy") if always_proxied and name in os.environ}
    with http_request_response(address, False, ca.read_bytes(), (key, key.public_key())) as calls:
        os.environ.update(exempt)
        node, receive, send, _get_run, _get_bundle, pull_object, push_object, confirm = calls
        yield Node(node, receive, send, pull_object, push_object, confirm)
