"""A federation's jobs, from submission to results. The ServerApp and these commands share a folder."""

import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from silotune.deploy.coordinator import CoordinatorFolder
from silotune.errors import InputError, RunError
from silotune.io.atomic import replacing_folder, write_atomically
from silotune.io.files import load_json, load_json_lines, save_json
from silotune.io.logs import printable
from silotune.io.mistakes import NAME_PATTERN
from silotune.progress import watcher
from silotune.runtime.control import Control, FlowerRun, UnreachableError
from silotune.schema.deployment import STATS, Answers, Submission
from silotune.schema.job import Job
from silotune.schema.run import Round, Summary
from silotune.schema.stats import Stats
from silotune.server_app.adapters import open_adapter
from silotune.server_app.folder import RunFolder
from silotune.server_app.jobs import at_real_sites, job_toml

Answer = TypeVar("Answer", Answers, Stats)

_POLL, _LINK_MAY_BE_DOWN, _TO_EXIT = 0.5, 180.0, 60.0
_SUBMISSION = "submission.json"
_FORGOTTEN = FlowerRun(True, "failed", "The SuperLink no longer knows of it.")


@dataclass(frozen=True)
class RunState:
    name: str
    state: str
    """`running`, `waiting`, `completed`, `stopped` or `failed`."""
    rounds: int
    detail: str


class Submissions:
    def __init__(self, folder: CoordinatorFolder, control: Control) -> None:
        self._folder, self._control = folder, control
        self._jobs, self._runs = folder.server / "jobs", folder.server / "runs"

    def submit(self, job: Job, name: str | None, stem: str) -> str:
        job = at_real_sites(job)
        self._check(job)
        if name is None:
            stem = re.sub(r"[^\w.-]", "-", stem).lstrip("_.-")[:56] or "job"
            names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            name = next(each for each in names if not self._taken(each))
        if not re.fullmatch(NAME_PATTERN, name) or self._taken(name):
            raise InputError(f"'{name}' is taken, or no plain name. Choose another, or resume that run.")
        try:
            self._stage(job, self._jobs / name)
            self._start(name, resume=False)
        except BaseException:
            shutil.rmtree(self._jobs / name, ignore_errors=True)
            raise
        return name

    def ask(self, job: Job) -> Answers:
        answers = self._put(job, True, Answers)
        return answers.model_copy(update={"warnings": answers.warnings + _unscored(job, answers)})

    def stats(self, job: Job) -> Stats:
        self._check(at_real_sites(job))
        return self._put(job, STATS, Stats)

    def _put(self, job: Job, asked: str | bool, schema: type[Answer]) -> Answer:
        """Statistics are paid for, so the coordinator keeps its copy of them."""
        job = at_real_sites(job)
        job.spec()
        stem = self._folder.server / "answers" / uuid.uuid4().hex
        question, answer = stem.with_suffix(".toml"), stem.with_suffix(".json")
        write_atomically(question, job_toml(job).encode())
        run = None
        try:
            config: dict[str, str | bool] = {"job": self._inside(question), "out": self._inside(answer), "ask": asked}
            run = self._control.start(self._folder.app, config)
            *_, last = self._watch(run)
            run = None
            if not answer.exists():
                raise RunError(f"The sites could not be asked: {_cause(last)}")
            return load_json(answer, schema)
        finally:
            if run is not None:
                with suppress(RunError):
                    self._control.stop(run)
            question.unlink()
            if schema is Answers:
                answer.unlink(missing_ok=True)

    def follow(self, name: str) -> Summary:
        """Tells the watcher of every round. Raises `RunError` unless the run completes."""
        told, said, metrics = 0, None, self._runs / name / "metrics.jsonl"
        for run in self._watch(self._flower_run(name)):
            summary = self._summary(name)
            if summary and summary.waiting and summary.waiting != said and not run.finished:
                watcher().waiting(said := summary.waiting)
            for result in (load_json_lines(metrics, Round) if metrics.exists() else [])[told:]:
                watcher().finished_round(result)
                told += 1
        if summary and summary.status == run.outcome == "completed":
            return summary
        raise RunError(
            f"The run '{name}' has {run.outcome}. {_cause(run)} `silotune federation resume {name}` goes on."
        )

    def stop(self, name: str) -> None:
        number = self._flower_run(name)
        if self._control.runs().get(number, _FORGOTTEN).finished:
            raise InputError(f"The run '{name}' is not running. `silotune federation status` shows those that are.")
        self._control.stop(number)

    def resume(self, name: str) -> None:
        if not self._control.runs().get(self._flower_run(name), _FORGOTTEN).finished:
            raise InputError(f"The run '{name}' is still running. Follow it, or stop it first.")
        lock = self._runs / name / ".lock"
        try:
            # A ServerApp that was stopped takes a moment to notice.
            if lock.exists():
                with FileLock(lock, timeout=_TO_EXIT):
                    pass
        except Timeout:
            raise RunError(f"A ServerApp still holds the run '{name}'. Wait, or restart that service.") from None
        self._start(name, resume=(self._runs / name / "run.json").exists())

    def fetch(self, name: str, out: Path) -> Path:
        if (
            not re.fullmatch(NAME_PATTERN, name)
            or not (summary := self._summary(name))
            or summary.status != "completed"
        ):
            raise InputError(f"No run '{name}' has completed. `silotune federation status` shows them all.")
        if out.exists():
            raise InputError(f"{out} exists already. Choose another --out.")
        run = RunFolder(self._runs / name)
        run.check(run.manifest, run.job, run.summary, run.metrics)
        open_adapter(run.adapter, with_card=True)
        with replacing_folder(out) as partial:
            shutil.copytree(run.path, partial, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        return out

    def states(self) -> list[RunState]:
        runs, found = self._control.runs(), []
        for file in sorted(self._jobs.glob(f"*/{_SUBMISSION}"), key=lambda path: path.stat().st_mtime):
            name = file.parent.name
            run, summary = runs.get(load_json(file, Submission).flower_run, _FORGOTTEN), self._summary(name)
            if not run.finished:
                waiting = summary.waiting if summary else None
                state, detail = "waiting" if waiting else "running", waiting or ""
            elif summary and summary.status == "completed":
                state, detail = "completed", f"not delivered to {', '.join(summary.undelivered)}"
                detail = detail if summary.undelivered else ""
            else:
                state, detail = run.outcome, _cause(run)
            found.append(RunState(name, state, summary.rounds if summary else 0, detail))
        return found

    def _check(self, job: Job) -> None:
        admitted = [node.name for node in self._control.nodes()]
        missing = [name for name in job.spec().budgets if name not in admitted]
        # A key that was registered with Flower's own command has no name, and could be any site's.
        if len(missing) > admitted.count(""):
            raise InputError(f"The job's site '{missing[0]}' is not admitted. Admit it, or take it out of the job.")

    def _stage(self, job: Job, folder: Path) -> None:
        """Copy in what the server reads, since in a container it sees nothing else."""
        folder.mkdir()
        changes: dict[str, object] = {}
        if job.validation and not job.validation.file.startswith("hf:"):
            copied = _copy(Path(job.validation.file), folder / "validation")
            joined = job.validation.with_join_at(lambda file: _copy(Path(file), folder / "joined"))
            changes["validation"] = joined.model_copy(update={"file": copied})
        if job.start_from:
            source = Path(job.start_from)
            changes["start_from"] = _copy(
                source / "adapter" if (source / "adapter").is_dir() else source, folder / "start"
            )
        write_atomically(folder / "job.toml", job_toml(job.model_copy(update=changes)).encode())

    def _start(self, name: str, *, resume: bool) -> None:
        paths = {"job": self._inside(self._jobs / name / "job.toml"), "out": self._inside(self._runs / name)}
        run = self._control.start(self._folder.app, {**paths, "resume": resume})
        save_json(self._jobs / name / _SUBMISSION, Submission(flower_run=run))

    def _watch(self, number: int) -> Iterator[FlowerRun]:
        """Until it is finished. A run outlives a short absence of the SuperLink."""
        heard = time.monotonic()
        while True:
            try:
                run, heard = self._control.runs().get(number, _FORGOTTEN), time.monotonic()
            except UnreachableError:
                if time.monotonic() - heard > _LINK_MAY_BE_DOWN:
                    raise
            else:
                yield run
                if run.finished:
                    return
            time.sleep(_POLL)

    def _flower_run(self, name: str) -> int:
        file = self._jobs / name / _SUBMISSION
        if not re.fullmatch(NAME_PATTERN, name) or not file.exists():
            raise InputError(f"No run '{name}' was submitted here. `silotune federation status` shows them all.")
        return load_json(file, Submission).flower_run

    def _summary(self, name: str) -> Summary | None:
        file = self._runs / name / "summary.json"
        return load_json(file, Summary) if file.exists() else None

    def _taken(self, name: str) -> bool:
        return (self._jobs / name).exists() or (self._runs / name).exists()

    def _inside(self, path: Path) -> str:
        return str(path.relative_to(self._folder.server))


def _unscored(job: Job, answers: Answers) -> list[str]:
    known = [site.enrolled for site in answers.sites.values() if site.enrolled]
    if job.validation or any(site.evaluates for site in known):
        return []
    cause = (
        "no site releases scores" if len(known) == len(answers.sites) else "a site releases none unless it chooses to"
    )
    auroc = (
        ", apart from an AUROC on the training rows"
        if job.is_yes_or_no and job.stages and job.stages.calibration_share
        else ""
    )
    return [
        f"The run {'would' if len(known) == len(answers.sites) else 'may'} end with no score{auroc}: the job has no "
        f'`validation` file, and {cause}. Add a public one, or ask the sites to set evaluation = "noisy".'
    ]


def _copy(source: Path, into: Path) -> str:
    """Returns the copy's path from the job's folder."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Check the path in the job.")
    into.mkdir()
    if source.is_dir():
        shutil.copytree(source, into / source.name, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, into / source.name)
    return f"{into.name}/{source.name}"


def _cause(run: FlowerRun) -> str:
    text = printable(run.details.removeprefix("ServerApp failed with exception: ")).rstrip(".")
    return f"{text}." if text else "Flower gives no cause."
