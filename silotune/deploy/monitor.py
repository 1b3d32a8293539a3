"""Watching a site's worker from outside its process, and keeping the file that says how the site is."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from silotune.errors import SilotuneError
from silotune.io.files import save_json
from silotune.schema.deployment import SiteState, WorkerReport

OFFLINE_AFTER = 30.0
"""Seconds without an acknowledged heartbeat. The SuperLink allows twice that."""
RESTART_AFTER = 180.0
"""Long enough that an ordinary outage does not cost the loaded model."""

_TICK = 0.5
_STARTING = SiteState(state="connecting", detail="The site is starting, and connecting to the coordinator.")
_ONLINE = SiteState(state="online", detail="The site is connected to the coordinator.")
_SILENT = "The site's worker has stopped responding, and will be restarted if that lasts."
_ENDED = "The site's worker ended unexpectedly and is being restarted; the log says why."


class Liveness:
    """Only a recent, acknowledged heartbeat counts as online, so a fault that nobody foresaw shows as offline too."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._node: int | None = None
        self._acknowledged: float | None = None
        self._cause: str | None = None
        self._ready = False
        self._restart_at = clock() + RESTART_AFTER

    def heard(self, report: WorkerReport) -> None:
        self._node = report.node
        if report.cause:
            self._cause = report.cause
        elif report.node is not None:
            self._acknowledged, self._cause, self._ready = self._clock(), None, report.ready
            self._restart_at = self._acknowledged + RESTART_AFTER

    def ended(self) -> int | None:
        """Returns the node's id if the worker left it online."""
        node, self._node, self._acknowledged = self._node, None, None
        self._cause = self._cause or _ENDED
        self._restart_at = self._clock() + RESTART_AFTER
        return node

    def state(self) -> SiteState:
        if self._acknowledged is None and self._cause is None:
            return _STARTING
        if self._acknowledged is not None and self._clock() - self._acknowledged < OFFLINE_AFTER:
            return _ONLINE if self._ready else _STARTING
        return SiteState(state="offline", detail=self._cause or _SILENT)

    def overdue(self) -> bool:
        """Whether to restart the worker now. It is true once for each wait."""
        if due := self._clock() >= self._restart_at:
            self._restart_at, self._cause = self._clock() + RESTART_AFTER, self._cause or _SILENT
        return due


class Monitor:
    """The worker writes its reports to `pipe`, which a full disk cannot block."""

    def __init__(self, file: Path) -> None:
        self._file, self._liveness, self._lock = file, Liveness(), threading.Lock()
        self._saved: SiteState | None = None
        read, self.pipe = os.pipe()
        for end in (read, self.pipe):
            os.set_blocking(end, False)
        self._reports = os.fdopen(read, "rb", buffering=0)

    @contextmanager
    def watching(self, log: Callable[[str], None], restart: Callable[[], None]) -> Iterator[None]:
        """In a thread, since the supervisor's own loop waits while it stops a program."""
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=(stop, log, restart), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self._file.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self.pipe)
        self._reports.close()

    def ended(self) -> int | None:
        """Returns the node's id if the worker left it online."""
        with self._lock:
            self._read()
            return self._liveness.ended()

    def _watch(self, stop: threading.Event, log: Callable[[str], None], restart: Callable[[], None]) -> None:
        logged = _STARTING.state
        while not stop.is_set():
            with self._lock:
                self._read()
                now, overdue = self._liveness.state(), self._liveness.overdue()
            if now.state != logged:
                log(f"WARNING: The site is offline. {now.detail}" if now.state == "offline" else now.detail)
                logged = now.state
            if overdue:
                log(f"WARNING: The worker has not been online for {RESTART_AFTER:g} s, so it is restarted.")
                restart()
            self._save(now)
            stop.wait(_TICK)

    def _read(self) -> None:
        # A report is short enough for a pipe to take it whole.
        for line in (self._reports.read() or b"").splitlines():
            with suppress(ValidationError):
                self._liveness.heard(WorkerReport.model_validate_json(line))

    def _save(self, state: SiteState) -> None:
        """A state that cannot be written leaves the file to go stale, so that the earlier one is not believed."""
        try:
            if state != self._saved:
                save_json(self._file, state)
            # By this machine's clock, which a file server's may differ from.
            os.utime(self._file, (time.time(), time.time()))
            self._saved = state
        except (OSError, SilotuneError):
            self._saved = None
