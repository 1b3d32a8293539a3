"""A node's calls to the SuperLink, made until they are answered, and the heartbeat that keeps it online.

Flower's own loop gives up on a status of 500 or a broken TLS handshake. On a heartbeat that ends only its thread, and
the node then lives on offline.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as api
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import ObjectTree, PushObjectRequest, PushObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import FlowerError
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.run import RunNotRunningException
from flwr.supernode.fleet_http_client import FleetHttpClient

from silotune.runtime.fleet import FAILURES, NOT_ADMITTED, Fault, explain
from silotune.schema.deployment import WorkerReport

Asked = TypeVar("Asked")
Answered = TypeVar("Answered")

log = logging.getLogger(__name__)

_BEAT, _FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 0.25, 5.0
_ELSEWHERE = Fault(
    "The coordinator still counts another copy of this site as connected.",
    "After a crash that passes within a minute. Otherwise stop the other copy.",
)


class Session:
    def __init__(self, client: FleetHttpClient, address: str, report: Callable[[WorkerReport], None]) -> None:
        self.client, self._address, self._report = client, address, report
        self.node = Node()
        self._closed = threading.Event()
        self._ready = False
        self._unanswered = False
        """Whether the server may be waiting for a reply that will never come."""
        self._failing: dict[int, Fault] = {}
        """By thread, for the calls that are being tried again."""
        self._logged: Fault | None = None

    @contextmanager
    def online(self, key: bytes) -> Iterator[None]:
        self._activate(key)
        self._tell()
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            yield
        finally:
            self._closed.set()
            # A heartbeat that came later would put the node online again.
            heart.join()
            with suppress(*FAILURES):
                self.client.DeactivateNode(api.DeactivateNodeRequest(node_id=self.node.node_id))
                self._report(WorkerReport(node=None))

    def receive(self) -> tuple[Message, ObjectTree] | None:
        response = self.call(self._pull, api.PullMessagesRequest(node=self.node))
        unanswered, self._unanswered = self._unanswered, False
        if unanswered and not response.messages_list:
            self._rejoin()
        if not self._ready:
            self._ready = True
            self._heartbeat()
        if not response.messages_list:
            return None
        return message_from_proto(response.messages_list[0]), response.message_object_trees[0]

    def send(self, message: Message, tree: ObjectTree, seconds: float) -> tuple[set[str], str]:
        request = api.PushMessagesRequest(
            node=self.node,
            messages_list=[message_to_proto(remove_content_from_message(message))],
            message_object_trees=[tree],
            clientapp_runtime_list=[seconds],
        )
        response, repeated = self._call(self.client.PushMessages, request)
        if repeated and not response.objects_to_push:
            # The server has taken the first announcement, whose answer was lost, and waits for the content. The
            # SuperLink refuses the second, and accepts the objects that it lacks under no session's name.
            return {each.object_id for each in iterate_object_tree(tree)}, ""
        return set(response.objects_to_push), response.session_id

    def push_object(self, request: PushObjectRequest) -> PushObjectResponse:
        """The SuperLink declines an object that it has already, as it does when only its first answer was lost."""
        response, repeated = self._call(self.client.PushObject, request)
        stored = response.stored or repeated or not request.session_id
        self._unanswered |= not stored
        return PushObjectResponse(stored=stored)

    def call(self, method: Callable[[Asked], Answered], request: Asked) -> Answered:
        """Only the SuperLink's own refusal is final. The supervisor ends a worker whose call never succeeds."""
        return self._call(method, request)[0]

    def _call(self, method: Callable[[Asked], Answered], request: Asked) -> tuple[Answered, bool]:
        """The answer, and whether the call had to be repeated."""
        pause = _FIRST_PAUSE
        try:
            while True:
                try:
                    return method(request), pause > _FIRST_PAUSE
                except FAILURES as error:
                    if (status := _refusal(error)) == 403:
                        raise RunNotRunningException from None
                    if status:
                        self._unanswered = True
                        raise
                    self._failing[threading.get_ident()] = self._failed(error)
                    if self._closed.wait(pause):
                        raise
                    pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._failing.pop(threading.get_ident(), None)

    def _activate(self, key: bytes) -> None:
        request = api.ActivateNodeRequest(public_key=key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        while not self.node.node_id:
            try:
                self.node = Node(node_id=self.client.ActivateNode(request).node_id)
            except FAILURES as error:
                fault = explain(error, self._address)
                self._tell(_ELSEWHERE if fault == NOT_ADMITTED and self._is_admitted(key) else fault)
            if not self.node.node_id:
                self._closed.wait(_LONGEST_PAUSE)

    def _is_admitted(self, key: bytes) -> bool:
        """The SuperLink refuses an unknown key and a second activation alike, but only a known key gets this far."""
        try:
            self.client.ActivateNode(api.ActivateNodeRequest(public_key=key, heartbeat_interval=0))
        except FAILURES as error:
            return _refusal(error) == 400
        return False

    def _pull(self, request: api.PullMessagesRequest) -> api.PullMessagesResponse:
        try:
            return self.client.PullMessages(request)
        except FAILURES as error:
            # The SuperLink hands a message out once, even if its answer is lost on the way.
            self._unanswered |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise

    def _rejoin(self) -> None:
        """The server stops waiting for a node that has left and come back. Otherwise it would wait out its timeout."""
        with suppress(httpx.HTTPStatusError):  # It is offline already.
            self.call(self.client.DeactivateNode, api.DeactivateNodeRequest(node_id=self.node.node_id))
        self._unanswered = False
        while not self._heartbeat() and not self._closed.wait(1):
            pass

    def _beat(self) -> None:
        pause = _BEAT
        while not self._closed.wait(pause):
            pause = _BEAT if self._heartbeat() else _BEAT / 5

    def _heartbeat(self) -> bool:
        """One that is acknowledged also brings an offline node back."""
        request = SendNodeHeartbeatRequest(node=self.node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        try:
            if not self.client.SendNodeHeartbeat(request).success:
                raise ValueError("The heartbeat was not acknowledged.")
        except FAILURES as error:
            self._failed(error)
            return False
        # A node that cannot take or answer messages is of no use, though the SuperLink lists it.
        self._tell(next(iter(self._failing.copy().values()), None))
        return True

    def _failed(self, error: Exception) -> Fault:
        self._tell(fault := explain(error, self._address))
        if fault == NOT_ADMITTED and not self._closed.is_set():
            # The node's id is void, so work in hand is too. The next worker asks for a new one.
            self._closed.set()
            os.kill(os.getpid(), signal.SIGINT)
        return fault

    def _tell(self, fault: Fault | None = None) -> None:
        if fault and (self._logged is None or fault.fix != self._logged.fix):
            log.warning("%s", fault)
        self._logged = fault
        cause = fault.cause if fault else None
        self._report(WorkerReport(node=self.node.node_id or None, ready=self._ready, cause=cause))


def _refusal(error: Exception) -> int | None:
    """The status, if the SuperLink itself understood the call and declined it."""
    if isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error:
        return error.response.status_code if FlowerError.from_json(error.response.text) else None
    return None
