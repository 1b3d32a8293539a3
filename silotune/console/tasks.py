"""Work that opens the records or loads a model. It runs in a process of its own, one task at a time, so that the pages
stay quick and the memory is given back."""

import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from silotune.errors import InputError

Kind = Literal["trial", "evaluate", "audit"]
PROGRESS = "progress: "


@dataclass
class Task:
    kind: Kind
    subject: str
    """A job's digest, or a run's id."""
    stages: list[str] = field(default_factory=lambda: ["Loading the model and the records"])
    began: float = field(default_factory=time.monotonic)
    outcome: Literal["running", "done", "failed", "stopped"] = "running"

    @property
    def seconds(self) -> int:
        return round(time.monotonic() - self.began)


class Tasks:
    def __init__(self, site_file: Path) -> None:
        self._file, self._lock = site_file, threading.Lock()
        self._latest: dict[tuple[Kind, str], Task] = {}
        self._current: tuple[Task, subprocess.Popen[str]] | None = None

    def latest(self, kind: Kind, subject: str) -> Task | None:
        return self._latest.get((kind, subject))

    def start(self, kind: Kind, subject: str) -> None:
        with self._lock:
            if self._current and (running := self._current[0]).outcome == "running":
                if (running.kind, running.subject) == (kind, subject):
                    return
                raise InputError("Another trial, evaluation or audit is running here. Wait for it, or stop it.")
            command = [sys.executable, "-P", "-m", "silotune.console.task_process", kind, str(self._file), subject]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._latest[kind, subject] = task = Task(kind, subject)
            self._current = task, process
        threading.Thread(target=_follow, args=(task, process), daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            if self._current and self._current[0].outcome == "running":
                task, process = self._current
                task.outcome = "stopped"
                process.kill()
                process.wait()


def _follow(task: Task, process: "subprocess.Popen[str]") -> None:
    with process:
        for line in process.stdout or ():
            if line.startswith(PROGRESS):
                task.stages.append(line.removeprefix(PROGRESS).strip())
        code = process.wait()
    if task.outcome == "running":
        task.outcome = "failed" if code else "done"
