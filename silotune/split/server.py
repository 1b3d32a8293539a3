"""The gRPC service: credentials, deadlines, and a status for everything that can go wrong."""

import hmac
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import torch
from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1 import health, health_pb2

from silotune.errors import InputError
from silotune.schema.settings import Compute
from silotune.schema.split import Cut
from silotune.schema.split_run import Limits
from silotune.split import trunk_pb2 as pb
from silotune.split import wire
from silotune.split.layers import Layers, fingerprint, trunk_of
from silotune.split.session import Session
from silotune.split.sessions import Sessions
from silotune.split.wire import VERSION, StatusError

log = logging.getLogger(__name__)

_LONGEST_DEADLINE = 3600
_CALLS_A_CLIENT = 4

Chunks = Iterator[pb.Chunk]


@dataclass(frozen=True)
class Access:
    address: str = "127.0.0.1:0"
    tls: tuple[bytes, bytes] | None = None
    """The private key and the certificate chain, as PEM."""
    tokens: Mapping[str, str] | None = None
    """By client. Without them, anyone on this machine is the client `local`."""

    def __post_init__(self) -> None:
        if not wire.is_loopback(self.address) and not (self.tls and self.tokens):
            raise InputError(
                f"{self.address} can be reached from other machines, so it needs TLS and client credentials. "
                "Give --cert, --key and --clients, or listen on 127.0.0.1."
            )


class _Service:
    def __init__(self, sessions: Sessions, tokens: Mapping[str, str] | None, limits: Limits) -> None:
        self._sessions, self._tokens = sessions, tokens
        # So that one client's stalled streams cannot take every thread. Clients without tokens share one name.
        most = _CALLS_A_CLIENT * limits.sessions
        self._calls = {name: threading.Semaphore(most) for name in tokens or ["local"]}
        self.threads = most * len(self._calls) + 4

    def handlers(self) -> Any:
        """Requests are parsed here rather than by gRPC, which would report a malformed one as its own failure."""
        methods = {
            "Open": self._unary(self._open, pb.OpenRequest),
            "Forward": self._streaming(self._forward),
            "Backward": self._streaming(self._backward),
            "Step": self._unary(self._step, pb.StepRequest),
            "Save": self._unary(self._save, pb.SaveRequest),
            "Download": self._streaming(self._download),
            "Upload": self._streaming(self._upload),
            "Close": self._unary(self._close, pb.CloseRequest),
        }
        return grpc.method_handlers_generic_handler(wire.SERVICE, methods)

    def _open(self, owner: str, request: pb.OpenRequest) -> pb.OpenReply:
        return pb.OpenReply(version=VERSION, session=self._sessions.open(owner, request))

    def _forward(self, session: Session, header: pb.Header, chunks: Chunks) -> Chunks:
        return _exchange(session, header, chunks, session.admit, session.forward)

    def _backward(self, session: Session, header: pb.Header, chunks: Chunks) -> Chunks:
        return _exchange(session, header, chunks, session.gradient_shape, session.backward)

    def _step(self, owner: str, request: pb.StepRequest) -> pb.Done:
        session, began = self._sessions.find(owner, request.session), time.perf_counter()
        with session.busy():
            session.apply(request)
        return pb.Done(version=VERSION, seconds=time.perf_counter() - began)

    def _save(self, owner: str, request: pb.SaveRequest) -> pb.SaveReply:
        session = self._sessions.find(owner, request.session)
        with session.busy():
            return pb.SaveReply(version=VERSION, digest=self._sessions.save(session, request))

    def _download(self, session: Session, header: pb.Header, chunks: Chunks) -> Chunks:
        with session.busy():
            return wire.to_chunks(pb.Header(), session.tensor(header.name).detach().clone())

    def _upload(self, session: Session, header: pb.Header, chunks: Chunks) -> Chunks:
        tensor = session.tensor(header.name)
        given = wire.read_tensor(header, chunks, tuple(tensor.shape))
        with session.busy():
            tensor.data.copy_(given)
        return wire.to_chunks(pb.Header())

    def _close(self, owner: str, request: pb.CloseRequest) -> pb.Done:
        self._sessions.close(owner, request.session, request.forget)
        return pb.Done(version=VERSION)

    def _unary(self, method: Callable[[str, Any], Any], kind: Any) -> Any:
        """Taken as a stream, which is the same on the wire. Otherwise gRPC would hold a thread until the request
        came, before the credential was checked."""

        def handle(raw: Iterator[bytes], context: Any) -> bytes:
            with self._call(context) as owner:
                request = kind.FromString(next(raw, b""))
                wire.check_version(request.version)
                return method(owner, request).SerializeToString()

        return grpc.stream_unary_rpc_method_handler(handle)

    def _streaming(self, method: Callable[[Session, pb.Header, Chunks], Chunks]) -> Any:
        def handle(raw: Iterator[bytes], context: Any) -> Iterator[bytes]:
            with self._call(context) as owner:
                chunks = map(pb.Chunk.FromString, raw)
                header = wire.read_header(chunks)
                for chunk in method(self._sessions.find(owner, header.session), header, chunks):
                    yield chunk.SerializeToString()

        return grpc.stream_stream_rpc_method_handler(handle)

    @contextmanager
    def _call(self, context: Any) -> Iterator[str]:
        try:
            owner = self._identify(dict(context.invocation_metadata()).get("authorization", ""))
            if (left := context.time_remaining()) is None or left > _LONGEST_DEADLINE:
                raise wire.invalid(f"Every call needs a deadline, of at most {_LONGEST_DEADLINE} seconds.")
            if not self._calls[owner].acquire(blocking=False):
                raise StatusError(StatusCode.UNAVAILABLE, "This client has too many calls under way.")
            try:
                yield owner
            finally:
                self._calls[owner].release()
        except StatusError as error:
            log.info("Refused a call with %s: %s", error.code.name, error)
            context.abort(error.code, str(error))
        except DecodeError:
            context.abort(StatusCode.INVALID_ARGUMENT, "The message is not one of trunk.proto.")
        except (MemoryError, torch.OutOfMemoryError):
            context.abort(StatusCode.RESOURCE_EXHAUSTED, "The server ran out of memory. Send smaller micro-batches.")
        except grpc.RpcError:
            raise
        except Exception:
            log.exception("A call failed.")
            context.abort(StatusCode.INTERNAL, "The server failed; its log has the cause.")

    def _identify(self, credential: str) -> str:
        if self._tokens is None:
            return "local"
        for name, token in self._tokens.items():
            if hmac.compare_digest(credential.encode(), f"Bearer {token}".encode()):
                return name
        raise StatusError(StatusCode.UNAUTHENTICATED, "The token is missing or wrong. Check `server.token_file`.")


def _health_handlers(status: Any, pool: ThreadPoolExecutor) -> Any:
    """Health checks need no token, so they get threads of their own, where a stalled one delays no session."""

    def handler(kind: Callable[..., Any], method: Callable[..., Any]) -> Any:
        behaviour: Any = partial(method)
        behaviour.experimental_thread_pool, behaviour.experimental_non_blocking = pool, method == status.Watch
        return kind(
            behaviour, health_pb2.HealthCheckRequest.FromString, health_pb2.HealthCheckResponse.SerializeToString
        )

    methods = {
        "Check": handler(grpc.unary_unary_rpc_method_handler, status.Check),
        "Watch": handler(grpc.unary_stream_rpc_method_handler, status.Watch),
    }
    return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)


def _exchange(
    session: Session,
    header: pb.Header,
    chunks: Chunks,
    expected: Callable[[pb.Header], tuple[int, ...]],
    compute: Callable[[pb.Header, torch.Tensor], torch.Tensor],
) -> Chunks:
    began = time.perf_counter()
    with session.busy():
        shape = expected(header)
    waited = time.perf_counter() - began
    # Unlocked, so that one tensor can arrive while another is computed.
    tensor = wire.read_tensor(header, chunks, shape)
    began = time.perf_counter()
    with session.busy():
        result = compute(header, tensor).detach().cpu()
    return wire.to_chunks(pb.Header(seconds=waited + time.perf_counter() - began), result)


@contextmanager
def serving(source: str, cut: Cut, state: Path, access: Access, limits: Limits, compute: Compute) -> Iterator[str]:
    """Serve the layers between the cuts until the block ends. Yields the address, with the port that was taken."""
    held = trunk_of(source, cut)
    sessions = Sessions(Layers(source, held, compute), held, fingerprint(source), state, limits)
    service, status, stopped = _Service(sessions, access.tokens, limits), health.HealthServicer(), threading.Event()

    def reap() -> None:
        while not stopped.wait(min(10.0, limits.idle_seconds / 2)):
            sessions.expire()

    with ThreadPoolExecutor(service.threads, "trunk") as pool, ThreadPoolExecutor(4, "health") as checks:
        handlers = [service.handlers(), _health_handlers(status, checks)]
        # By default a second server could bind the same port, and take some of the calls.
        server = grpc.server(pool, handlers, options=[*wire.OPTIONS, ("grpc.so_reuseport", 0)])
        status.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        try:
            if access.tls:
                port = server.add_secure_port(access.address, grpc.ssl_server_credentials([access.tls]))
            else:
                port = server.add_insecure_port(access.address)
        except RuntimeError:
            raise InputError(
                f"Cannot listen on {access.address}. Check that the address is this machine's and the port is free."
            ) from None
        server.start()
        threading.Thread(target=reap, daemon=True).start()
        try:
            yield f"{access.address.rpartition(':')[0]}:{port}"
        finally:
            stopped.set()
            status.enter_graceful_shutdown()
            server.stop(grace=2).wait()
