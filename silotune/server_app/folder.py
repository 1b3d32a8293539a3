"""The run folder: claiming one, reopening one, and where its files are."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import (
    apply_overrides,
    full_path,
    load_json,
    load_json_lines,
    load_toml,
    read_toml,
    save_json,
    save_toml,
)
from silotune.io.resuming import changed_keys
from silotune.privacy.keys import make_roster_key
from silotune.privacy.ledger import Ledger
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.secure_sum import public_key
from silotune.report import run_report
from silotune.schema.audit import Audit
from silotune.schema.job import Job
from silotune.schema.run import Evaluation, Manifest, Round, Summary
from silotune.schema.site import Site
from silotune.server_app.demo import write_demo
from silotune.server_app.jobs import as_document, at_real_sites, job_toml, load_job
from silotune.server_app.setup import Setup

DEMO_DATA = "synthetic-data"
LOCK = ".lock"

_MAY_CHANGE = ("compute", "compare", "audit", "keep_rounds", "tensorboard", "scorer_paths")
_NEVER_DEFAULTS = ("data", "sites", "domains", "privacy.mechanism", "privacy.epsilon", "start_from", "holdout")


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other processes out of it."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is running in {folder}. Wait for it, or stop it.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = full_path(path)
        self.manifest = self.path / "run.json"
        self.job = self.path / "job.toml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoints" / "latest.safetensors"
        self.ledger = self.path / "server-ledger.sqlite"
        self.records = self.path / "records"
        self.adapter = self.path / "adapter"
        self.report = self.path / "report.html"
        self.evaluation = self.path / "evaluation.json"
        self.audit = self.path / "audit.json"
        self.tensorboard = self.path / "tensorboard"

    @staticmethod
    def choose(out: str | Path | None, name: str, resume: bool) -> "RunFolder":
        """`out`, or else the next free of runs/NAME, runs/NAME-2 and so on; to resume, the last one taken."""
        if out:
            folder = RunFolder(Path(out))
        else:
            paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
            last = free = next(paths)
            while free.exists():
                last, free = free, next(paths)
            folder = RunFolder(last if resume else free)
        folder._check(resume)
        return folder

    def load_job(
        self,
        file: str | Path | None,
        data_root: str | Path | None,
        overrides: Sequence[str],
        resume: bool,
        *,
        real_sites: bool = False,
    ) -> Job:
        """The job to run here. With no file it is the demo, whose data and job are written into the run folder."""
        if not file:
            file = self.path / DEMO_DATA / "job.toml"
            if not (resume and file.exists()):
                write_demo(file.parent)
        job = load_job(file, data_root, overrides)
        job = at_real_sites(job) if real_sites else job
        return self.resumed(job, apply_overrides(read_toml(full_path(file)), overrides)) if resume else job

    def resumed(self, job: Job, given: dict[str, Any]) -> Job:
        """The job that the run began with. `given` is what the user wrote for `job`, none of which may differ."""
        began = load_toml(self.job, Job)
        fixed = [{k: v for k, v in as_document(each).items() if k not in _MAY_CHANGE} for each in (began, job)]
        if changed := changed_keys(fixed[0], fixed[1], given, _NEVER_DEFAULTS):
            raise InputError(
                f"The run in {self.path} began with another `{changed[0]}`. Resume it with the same job and options "
                f"({self.job} has them all), or start a new run."
            )
        return began.model_copy(update={key: getattr(job, key) for key in _MAY_CHANGE})

    def site_file(self, name: str) -> Path:
        return self.path / "sites" / name / "site.toml"

    def round_weights(self, number: int) -> Path:
        return self.checkpoint.with_name(f"round-{number}.safetensors")

    def is_split(self) -> bool:
        """Whether `silotune split train` made it, with a job file of its own kind."""
        return self.summary.is_file() and b'"kind": "split"' in self.summary.read_bytes()

    def history(self) -> list[Round]:
        return load_json_lines(self.metrics, Round)

    def check_data(self, digests: Mapping[str, str], fix: str) -> None:
        began = load_json(self.manifest, Manifest).data_digests
        for source, digest in digests.items():
            if began.get(source) != digest:
                raise InputError(f"{source} has changed since the run began. {fix}")

    def write_report(self, summary: Summary) -> None:
        evaluation = load_json(self.evaluation, Evaluation) if self.evaluation.exists() else None
        audit = load_json(self.audit, Audit) if self.audit.exists() else None
        write_atomically(self.report, run_report(summary, self.history(), evaluation, audit).encode())

    @contextmanager
    def open(self, setup: Setup, resume: bool) -> Iterator[Manifest]:
        """Hold the folder for one process, having created the run in it or checked that it is the same run."""
        with held(self.path):
            self._check(resume)
            yield self._reopen(setup) if resume else self._create(setup)

    def _check(self, resume: bool) -> None:
        if resume and not self.manifest.is_file():
            raise InputError(f"{self.path} holds no run to resume. Check --out, or leave out --resume.")
        if resume or not self.path.exists():
            return
        if self.manifest.exists():
            raise InputError(f"{self.path} holds another run. Continue it with --resume, or choose another --out.")
        if not self.path.is_dir() or any(entry.name not in (LOCK, DEMO_DATA) for entry in self.path.iterdir()):
            raise InputError(f"{self.path} is not an empty folder. Choose another --out.")

    def _create(self, setup: Setup) -> Manifest:
        simulation = setup.simulation
        self.checkpoint.parent.mkdir()
        write_atomically(self.job, job_toml(setup.job).encode())
        roster = {}
        for name, site in simulation.sites.items():
            self.site_file(name).parent.mkdir(parents=True)
            if setup.job.server.secure_sum:
                roster[name] = public_key(make_roster_key(self.site_file(name).with_name(site.keys)))
        for name, site in simulation.sites.items():
            file = self.site_file(name)
            save_toml(file, site.model_copy(update={"roster": roster}))
            for rows_file, rows in simulation.rows[name].items():
                write_atomically(file.with_name(rows_file), rows.model_dump_json().encode())
            Ledger.create(file.with_name(site.ledger))
        if mechanism_of(setup.job).trusts_server:
            Ledger.create(self.ledger)
        manifest = Manifest(
            run=uuid.uuid4().hex,
            sites=list(setup.spec.budgets),
            simulated=bool(simulation.sites),
            data_digests=setup.digests,
            shared_records=setup.shared_records,
            cut=setup.cut,
            earlier=setup.earlier,
        )
        save_json(self.manifest, manifest)
        return manifest

    def _reopen(self, setup: Setup) -> Manifest:
        job = setup.job
        self.check_data(setup.digests, "Restore it, or start a new run.")
        # A run may go on with other hardware settings, after running out of memory for instance.
        for name, site in setup.simulation.sites.items():
            file = self.site_file(name)
            local = {"compute": job.compute, "scorer_paths": job.scorer_paths, "policy": site.policy}
            save_toml(file, load_toml(file, Site).model_copy(update=local))
        return load_json(self.manifest, Manifest)
