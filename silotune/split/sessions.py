"""The server's sessions and their checkpoints: who holds which, how many, and for how long."""

import hashlib
import logging
import re
import secrets
import shutil
import threading
import time
from pathlib import Path

from grpc import StatusCode

from silotune.schema.split_run import Limits
from silotune.split import trunk_pb2 as pb
from silotune.split.layers import Layers
from silotune.split.session import Session
from silotune.split.tuning import load_tensors, save_tensors
from silotune.split.wire import StatusError, invalid

log = logging.getLogger(__name__)


class Sessions:
    def __init__(self, layers: Layers, held: range, model: str, folder: Path, limits: Limits) -> None:
        """`model` is the checkpoint's fingerprint."""
        self._layers, self._held, self._model, self._folder, self._limits = layers, held, model, folder, limits
        self._open: dict[str, Session] = {}
        self._lock = threading.Lock()

    def open(self, owner: str, request: pb.OpenRequest) -> str:
        self._check(request)
        self.expire()
        with self._lock:
            # A client that was killed must not be shut out by its own old session.
            others = {key: each for key, each in self._open.items() if (each.owner, each.run) != (owner, request.run)}
            if len(others) >= self._limits.sessions:
                raise StatusError(
                    StatusCode.RESOURCE_EXHAUSTED, f"All {len(others)} sessions of the server are in use. Try later."
                )
            session = Session(self._layers, owner, request, self._limits.session_mb * 2**20)
            if request.digest:
                self._restore(session, request.digest)
            key = secrets.token_hex(16)
            self._open = others | {key: session}
        log.info("%s opened run %s at step %d.", owner, request.run, request.step)
        return key

    def find(self, owner: str, key: str) -> Session:
        session = self._open.get(key)
        if session is None or session.owner != owner:
            raise StatusError(StatusCode.NOT_FOUND, "The session has expired, or the server was restarted.")
        session.used = time.monotonic()
        return session

    def close(self, owner: str, key: str, forget: bool) -> None:
        with self._lock:
            if key not in self._open or self._open[key].owner != owner:
                return
            session = self._open.pop(key)
        if forget:
            shutil.rmtree(self._file(session, 0).parent, ignore_errors=True)
        log.info("%s closed run %s at step %d.", owner, session.run, session.step)

    def expire(self) -> None:
        with self._lock:
            for key, session in list(self._open.items()):
                if not session.lock.locked() and time.monotonic() - session.used > self._limits.idle_seconds:
                    del self._open[key]
                    log.info("The idle session of %s expired; its checkpoints stay.", session.owner)

    def save(self, session: Session, request: pb.SaveRequest) -> str:
        """The client writes its own checkpoint only after this returns, so the one that it names must survive too."""
        if request.step != session.step:
            raise StatusError(StatusCode.ABORTED, f"The session is at step {session.step}, not {request.step}.")
        file = self._file(session, session.step)
        if not file.parent.exists() and len(list(file.parent.parent.glob("*"))) >= self._limits.stored_runs:
            raise StatusError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"The server keeps {self._limits.stored_runs} unfinished runs of yours. Finish one, or have its "
                "folder under the server's --state deleted.",
            )
        content = save_tensors(file, session.tuning.state(), '{"format": 1}')
        for old in set(file.parent.glob("step-*")) - {file, self._file(session, request.keep)}:
            old.unlink()
        return hashlib.sha256(content).hexdigest()

    def _check(self, request: pb.OpenRequest) -> None:
        if not re.fullmatch(r"[0-9a-f]{32}", request.run):
            raise invalid("A run's id is 32 hexadecimal digits.")
        if request.model != self._model:
            raise StatusError(
                StatusCode.FAILED_PRECONDITION,
                "The client's model differs from the server's in weights or configuration. Give both the same files.",
            )
        if not self._held.start <= request.first < request.stop <= self._held.stop:
            back = self._layers.config.num_hidden_layers - self._held.stop
            raise StatusError(
                StatusCode.FAILED_PRECONDITION,
                f"The server lacks some of those layers. Set `cut.front` to at least {self._held.start}, and "
                f"`cut.back` to at least {back}.",
            )

    def _restore(self, session: Session, digest: str) -> None:
        file = self._file(session, session.step)
        if file.is_file():
            with file.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() == digest:
                    state, _ = load_tensors(file)
                    if all(
                        name in state and state[name].shape == t.shape for name, t in session.tuning.tensors.items()
                    ):
                        session.tuning.restore(state)
                        return
        raise StatusError(
            StatusCode.FAILED_PRECONDITION,
            f"The server has no matching checkpoint of step {session.step}. Use the server, --state folder and token "
            "that the run began with, or start a new run.",
        )

    def _file(self, session: Session, step: int) -> Path:
        return self._folder / session.owner / session.run / f"step-{step}.safetensors"
