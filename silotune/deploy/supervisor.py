"""Keeping a few programs running, with their output in one log."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Literal

import yaml

from silotune.deploy.compose import WORK
from silotune.errors import InputError, RunError
from silotune.io.logs import printable

LogFormat = Literal["text", "json"]

_FIRST_PAUSE, _LONGEST_PAUSE, _TO_STOP = 0.5, 15.0, 12.0
_COLOUR, _LEVEL = re.compile(r"\x1b\[[0-9;]*m"), re.compile(r"(DEBUG|INFO|WARNING|ERROR|CRITICAL) *: *")
# A line for each call that went well would be several a second.
_POLLING = re.compile(r'\[uvicorn\.access\] .*" 200$|^ControlServicer\.List\w+$')
_PR_SET_PDEATHSIG = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[str]
    folder: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    once: bool = False
    after: Sequence[str] = ()
    """Programs that run once, and must have succeeded first."""
    descriptors: Sequence[int] = ()
    """Open files that it inherits."""


class Supervisor:
    def __init__(self, programs: Sequence[Program], log_format: LogFormat = "text") -> None:
        self._programs, self._format = {program.name: program for program in programs}, log_format
        self._running: dict[str, tuple[subprocess.Popen[bytes], float]] = {}
        self._due = dict.fromkeys(self._programs, 0.0)
        self._pause = dict.fromkeys(self._programs, _FIRST_PAUSE)
        self._succeeded: set[str] = set()
        self._unwanted: set[str] = set()
        self._printing = threading.Lock()

    def run(self, ended: Callable[[str], None] = lambda name: None) -> None:
        """Until SIGINT or SIGTERM, or until the programs that run once are done, if there are any.

        `ended` is called for each program that ends, or is restarted, before then.
        """
        for program in self._programs.values():
            if not is_installed(needed := program.command[0]):
                raise InputError(f"The {program.name} needs {needed}, which is not installed. Install it.")
        stop = threading.Event()
        signals = {each: signal.signal(each, lambda *_: stop.set()) for each in (signal.SIGINT, signal.SIGTERM)}
        once = {name for name, program in self._programs.items() if program.once}
        try:
            while not stop.is_set() and not (once and once <= self._succeeded):
                for name, due in list(self._due.items()):
                    if time.monotonic() >= due and {*self._programs[name].after} <= self._succeeded:
                        self._start(self._programs[name])
                for name, (process, _) in list(self._running.items()):
                    if process.poll() is not None or name in self._unwanted:
                        self._ended(self._programs[name])
                        ended(name)
                time.sleep(0.25)
        finally:
            # In reverse, so that a node can still tell the SuperLink that it is leaving.
            for name in reversed(self._programs):
                if name in self._running:
                    self._stop(name)
            for each, handler in signals.items():
                signal.signal(each, handler)

    def restart(self, name: str) -> None:
        """From any thread."""
        self._unwanted.add(name)

    def keeps_ending(self, name: str) -> bool:
        """Whether it has ended soon after its start, several times in a row."""
        return self._pause[name] >= 8 * _FIRST_PAUSE

    def log(self, source: str, line: str) -> None:
        text = printable(_COLOUR.sub("", line)).rstrip()
        level, message = (found[1], text[found.end() :]) if (found := _LEVEL.match(text)) else ("INFO", text)
        if not message or _POLLING.search(message):
            return
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"format": 1, "time": now, "level": level.lower(), "source": source, "message": message}
        with self._printing, suppress(OSError):
            print(json.dumps(entry) if self._format == "json" else f"{now} {level:7} {source} | {message}", flush=True)

    def _start(self, program: Program) -> None:
        self._unwanted.discard(program.name)
        try:
            process = subprocess.Popen(
                program.command,
                cwd=program.folder,
                env=os.environ | {"PATH": _path(), "PYTHONUNBUFFERED": "1"} | dict(program.environment),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=program.descriptors,
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        except OSError as error:
            raise InputError(f"Cannot start {program.name}: {error}. Install the program, or mend the path.") from None
        del self._due[program.name]
        self._running[program.name] = process, time.monotonic()
        self.log("supervisor", f"Started {program.name} as process {process.pid}.")
        threading.Thread(target=self._relay, args=(program.name, process.stdout), daemon=True).start()

    def _relay(self, name: str, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self.log(name, line.decode(errors="replace"))

    def _ended(self, program: Program) -> None:
        name = program.name
        process, began = self._running[name]
        self._stop(name)
        if program.once and process.returncode:
            raise RunError(f"{name} failed, with exit code {process.returncode}. Its output is above.")
        if program.once:
            self._succeeded.add(name)
            return
        brief = time.monotonic() - began < 4 * _LONGEST_PAUSE
        self._pause[name] = pause = min(_LONGEST_PAUSE, 2 * self._pause[name]) if brief else 1.0
        self.log("supervisor", f"WARNING: {name} ended with code {process.returncode}, and restarts in {pause:g} s.")
        self._due[name] = time.monotonic() + pause

    def _stop(self, name: str) -> None:
        """With whatever it has started, as a container's end would."""
        process, _ = self._running.pop(name)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_installed(program: str) -> bool:
    return shutil.which(program, path=_path()) is not None


def _path() -> str:
    """Flower's programs find each other on the path, which lacks them where the environment was not activated."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath), "/usr/sbin"])


def programs_of(file: Path, volume: Path | None = None) -> list[Program]:
    """A compose file's services, to run without Docker. `volume` stands in for a named volume at their folder."""
    try:
        programs = []
        for name, service in yaml.safe_load(file.read_bytes())["services"].items():
            mounts = [each.split(":") for each in service["volumes"] if isinstance(each, str)]
            source = next(mount[0] for mount in mounts if mount[1] == WORK)
            waits = service.get("depends_on", {}).items()
            programs.append(
                Program(
                    name,
                    service["command"],
                    file.parent / source if volume is None else volume,
                    {key: str(value) for key, value in service["environment"].items() if value is not None},
                    once=service["restart"] == "no",
                    after=[other for other, until in waits if until["condition"] == "service_completed_successfully"],
                )
            )
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError, StopIteration):
        raise InputError(f"{file} is missing, or not in the form that Silotune writes. Use `docker compose`.") from None
    return programs
