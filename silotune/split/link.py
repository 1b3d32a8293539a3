"""The client's end of the connection. All that the server is ever sent passes through here."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc
import torch
from grpc import StatusCode

from silotune.errors import InputError, RunError
from silotune.schema.split import Remote
from silotune.schema.split_run import Traffic
from silotune.split import trunk_pb2 as pb
from silotune.split import wire
from silotune.split.wire import VERSION

Result = TypeVar("Result")

_PASSING = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
_USERS_TO_MEND = (StatusCode.UNAUTHENTICATED, StatusCode.FAILED_PRECONDITION, StatusCode.RESOURCE_EXHAUSTED)
SHORTEST_TOKEN = 16


class SessionLostError(RunError):
    """The server answers, but no longer holds what this client left there."""


def read_file(path: str | Path, what: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {what} {path}: {error.strerror}. Check the path.") from None


def check_token(token: str, whose: str) -> str:
    if len(token) < SHORTEST_TOKEN or not all("!" <= letter <= "~" for letter in token):
        raise InputError(
            f"The token {whose} must be at least {SHORTEST_TOKEN} ASCII characters, with no spaces. "
            "Make one with: openssl rand -hex 32"
        )
    return token


class Link:
    """Calls that may have been lost are repeated, which the server makes safe. Any thread may call."""

    def __init__(self, remote: Remote, token: str | None = None) -> None:
        if remote.address is None:
            raise InputError("No server is named. Give --server HOST:PORT, or --local to start one on this machine.")
        if token is None and remote.token_file:
            text = read_file(remote.token_file, "the token file").decode(errors="replace")
            token = check_token(text.strip(), f"in {remote.token_file}")
        local = wire.is_loopback(remote.address)
        if not local and not (remote.ca and token):
            raise InputError(
                f"{remote.address} is another machine, so it needs TLS and a credential. Give --ca and --token-file."
            )
        options = [*wire.OPTIONS, ("grpc.enable_http_proxy", int(not local)), ("grpc.max_reconnect_backoff_ms", 1000)]
        # The scheme is spelt out, or gRPC would read a host called `unix` as one.
        target = f"dns:///{remote.address}"
        if remote.ca:
            credentials = grpc.ssl_channel_credentials(read_file(remote.ca, "the certificate"))
            self._channel = grpc.secure_channel(target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(target, options)
        self._remote, self._session = remote, ""
        self._options = {
            "timeout": remote.deadline,
            "metadata": [("authorization", f"Bearer {token}")] if token else [],
        }
        self._lock = threading.Lock()
        self.traffic = Traffic()

    def open(self, request: pb.OpenRequest) -> None:
        self._session = self._unary("Open", request, pb.OpenReply).session

    def forward(self, hidden: torch.Tensor, purpose: pb.Purpose = pb.INFER, **place: int) -> torch.Tensor:
        """`place` is a training pass's `step` and `micro_batch`, or a generating one's `offset`."""
        return self._stream("Forward", {"purpose": purpose, **place}, hidden, tuple(hidden.shape))

    def backward(self, gradient: torch.Tensor, step: int, micro_batch: int) -> torch.Tensor:
        return self._stream("Backward", {"step": step, "micro_batch": micro_batch}, gradient, tuple(gradient.shape))

    def step(self, step: int, micro_batches: int, rate: float) -> None:
        request = pb.StepRequest(session=self._session, step=step, micro_batches=micro_batches, learning_rate=rate)
        self._unary("Step", request, pb.Done)

    def save(self, step: int, keep: int) -> str:
        return self._unary("Save", pb.SaveRequest(session=self._session, step=step, keep=keep), pb.SaveReply).digest

    def download(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        return self._stream("Download", {"name": name}, None, shape)

    def upload(self, name: str, tensor: torch.Tensor) -> None:
        self._stream("Upload", {"name": name}, tensor, None)

    def close(self, forget: bool = False) -> None:
        """One try is enough, since a session that is left open expires."""
        if self._session:
            request = pb.CloseRequest(version=VERSION, session=self._session, forget=forget).SerializeToString()
            with suppress(grpc.RpcError):
                self._channel.unary_unary(f"/{wire.SERVICE}/Close")(request, **self._options | {"timeout": 5})
        self._session = ""
        self._channel.close()

    def _unary(self, method: str, request: Any, kind: Any) -> Any:
        request.version = VERSION
        call = self._channel.unary_unary(f"/{wire.SERVICE}/{method}", type(request).SerializeToString, kind.FromString)

        def attempt() -> Any:
            began, reply = time.perf_counter(), call(request, **self._options)
            wire.check_version(reply.version)
            self._count(request.ByteSize(), reply.ByteSize(), began, getattr(reply, "seconds", 0.0))
            return reply

        return self._persist(attempt)

    def _stream(
        self, method: str, fields: dict[str, Any], tensor: torch.Tensor | None, shape: tuple[int, ...] | None
    ) -> torch.Tensor:
        call = self._channel.stream_stream(f"/{wire.SERVICE}/{method}", None, pb.Chunk.FromString)

        def attempt() -> torch.Tensor:
            began = time.perf_counter()
            sent = [
                chunk.SerializeToString()
                for chunk in wire.to_chunks(pb.Header(session=self._session, **fields), tensor)
            ]
            chunks = call(iter(sent), **self._options)
            try:
                header = wire.read_header(chunks)
                reply = wire.read_tensor(header, chunks, shape) if shape else torch.empty(0)
            finally:
                chunks.cancel()
            self._count(sum(map(len, sent)), header.ByteSize() + reply.nbytes, began, header.seconds)
            return reply

        return self._persist(attempt)

    def _persist(self, attempt: Callable[[], Result]) -> Result:
        give_up, pause = None, 0.05
        while True:
            try:
                return attempt()
            except wire.StatusError as error:
                raise RunError(f"The server's reply is unusable. {error}") from None
            except grpc.RpcError as error:
                # The server's words reach a terminal, so control characters do not.
                code, words = error.code(), "".join(filter(str.isprintable, error.details() or ""))[:400]
                reason = f"The server refused ({code.name}): {words}"
                if code in (StatusCode.NOT_FOUND, StatusCode.ABORTED):
                    raise SessionLostError(reason) from None
                if code not in _PASSING:
                    raise (InputError if code in _USERS_TO_MEND else RunError)(reason) from None
                give_up = give_up or time.monotonic() + self._remote.patience
                if time.monotonic() >= give_up:
                    raise RunError(
                        f"No answer from {self._remote.address} ({code.name}: {words}). Check that the server is "
                        "running, and that both sides agree on TLS and its certificate."
                    ) from None
            time.sleep(pause)
            pause = min(2.0, 2 * pause)

    def _count(self, up: int, down: int, began: float, server_seconds: float) -> None:
        seconds = time.perf_counter() - began
        with self._lock:
            before = self.traffic
            self.traffic = Traffic(
                bytes_up=before.bytes_up + up,
                bytes_down=before.bytes_down + down,
                call_seconds=before.call_seconds + seconds,
                server_seconds=before.server_seconds + (server_seconds if 0 <= server_seconds <= seconds else 0.0),
            )
