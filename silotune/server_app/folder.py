"""The run folder: claiming one, reopening one, and where its files are."""

import logging
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from silotune.errors import FullDiskError, InputError
from silotune.io.atomic import write_atomically
from silotune.io.checksums import CHECKSUMS, Checksums
from silotune.io.disk import writing
from silotune.io.files import (
    apply_overrides,
    full_path,
    json_bytes,
    load_json,
    load_json_lines,
    load_toml,
    read_toml,
    save_toml,
)
from silotune.io.resuming import changed_keys
from silotune.privacy.keys import make_roster_key
from silotune.privacy.ledger import Ledger, LedgerError
from silotune.privacy.mechanisms import mechanism_of
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.secure_sum import public_key
from silotune.report import run_report
from silotune.schema.audit import Audit
from silotune.schema.job import Job
from silotune.schema.run import Evaluation, Manifest, Round, Summary
from silotune.schema.site import RowSelection, Site
from silotune.server_app.demo import write_demo
from silotune.server_app.jobs import as_document, at_real_sites, job_toml, load_job

if TYPE_CHECKING:
    from silotune.server_app.setup import Setup

log = logging.getLogger(__name__)

DEMO_DATA = "synthetic-data"
LOCK = ".lock"

_MAY_CHANGE = ("compute", "compare", "audit", "keep_rounds", "tensorboard", "scorer_paths")
_NEVER_DEFAULTS = ("data", "sites", "domains", "privacy.mechanism", "privacy.epsilon", "start_from", "holdout")
# All that a run writes before run.json. A site's log is not among it, so nothing has been spent.
_PREPARED = re.compile(
    rf"checkpoints|sites(/[^/]+(/keys)?)?|(sites/[^/]+/(keys/)?)?\.?(job\.toml|run\.json|{CHECKSUMS}|site\.toml"
    r"|rows(-\d+)?\.json|roster\.key|(server-)?ledger\.sqlite(-journal)?)(\.partial)?"
)
_FIXED = (".toml", ".json", ".key")
_RESTORE = "Restore it from a copy, or start a new run."


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other processes out of it."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
    except Timeout:
        raise InputError(f"Another process is running in {folder}. Wait for it, or stop it.") from None
    except FullDiskError:
        raise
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
        self.checksums = Checksums(self.path)
        """Of the files that it began with, of the rounds that it keeps, and once it is completed of its summary."""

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
        resume = resume and self.manifest.exists()
        if not file:
            file = self.path / DEMO_DATA / "job.toml"
            if not (resume and file.exists()):
                write_demo(file.parent)
        job = load_job(file, data_root, overrides)
        job = at_real_sites(job) if real_sites else job
        return self.resumed(job, apply_overrides(read_toml(full_path(file)), overrides)) if resume else job

    def resumed(self, job: Job, given: dict[str, Any]) -> Job:
        """The job that the run began with. `given` is what the user wrote for `job`, none of which may differ."""
        self.check(self.job)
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

    def check(self, *files: Path) -> None:
        """That these files are as the run wrote them, where it recorded that."""
        for file in self.checksums.damaged(files.__contains__):
            again = file in (self.summary, self.metrics)
            fix = "Repeat the run's command with --resume, to write it again." if again else _RESTORE
            raise InputError(f"{self.checksums.fault(file)}. {fix} To go on unchecked, delete {self.checksums.path}.")

    def last_summary(self) -> Summary | None:
        """None where there is no sound one. The checkpoint and the ledgers hold all that it says."""
        try:
            self.check(self.summary)
            return load_json(self.summary, Summary)
        except InputError:
            return None

    def check_data(self, digests: Mapping[str, str], fix: str) -> None:
        """For whatever reads a finished run: that it is whole, and has the data that it began with."""
        self.check(self.manifest, self.job, self.summary, self.metrics, *self._site_files())
        self.check(*self.checkpoint.parent.glob("round-*"))
        self._check_digests(digests, fix)

    def _check_digests(self, digests: Mapping[str, str], fix: str) -> None:
        began = load_json(self.manifest, Manifest).data_digests
        for source, digest in digests.items():
            if began.get(source) != digest:
                raise InputError(f"{source} has changed since the run began. {fix}")

    def write_report(self, summary: Summary) -> None:
        evaluation = load_json(self.evaluation, Evaluation) if self.evaluation.exists() else None
        audit = load_json(self.audit, Audit) if self.audit.exists() else None
        write_atomically(self.report, run_report(summary, self.history(), evaluation, audit).encode())

    @contextmanager
    def open(self, setup: "Setup", resume: bool) -> Iterator[Manifest]:
        """Hold the folder for one process, having created the run in it or checked that it is the same run."""
        with held(self.path):
            self._check(resume)
            with writing(self.path):
                manifest = self._reopen(setup) if self.manifest.exists() else self._create(setup)
            yield manifest

    def begin(self, mode: int = 0o777) -> None:
        """The first step of a new run. It clears away what an attempt that died before run.json has left."""
        for entry in self._leftovers() or ():
            if entry.parent == self.path and entry != self.checkpoint.parent:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        with writing(self.path):
            self.checkpoint.parent.mkdir(mode, exist_ok=True)

    def _leftovers(self) -> list[Path] | None:
        """None unless the folder is such an attempt's: it has the lock and `checkpoints`, and nothing of a user's."""
        if self.manifest.exists() or not ((self.path / LOCK).exists() and self.checkpoint.parent.is_dir()):
            return None
        tops = [entry for entry in self.path.iterdir() if entry.name not in (LOCK, DEMO_DATA)]
        entries = [*tops, *(entry for top in tops for entry in top.rglob("*"))]
        return entries if all(_PREPARED.fullmatch(str(each.relative_to(self.path))) for each in entries) else None

    def _check(self, resume: bool) -> None:
        if self._leftovers() is not None:
            return
        if not self.manifest.exists() and self.job.exists() and self.metrics.exists():
            raise InputError(f"{self.manifest} is missing, and the run cannot go on without it. {_RESTORE}")
        if resume and not self.manifest.is_file():
            raise InputError(f"{self.path} holds no run to resume. Check --out, or leave out --resume.")
        if resume or not self.path.exists():
            return
        if self.manifest.exists():
            raise InputError(f"{self.path} holds another run. Continue it with --resume, or choose another --out.")
        if not self.path.is_dir() or any(entry.name not in (LOCK, DEMO_DATA) for entry in self.path.iterdir()):
            raise InputError(f"{self.path} is not an empty folder. Choose another --out.")

    def _create(self, setup: "Setup") -> Manifest:
        simulation = setup.simulation
        self.begin()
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
        self.save_manifest(manifest)
        return manifest

    def save_manifest(self, manifest: Manifest) -> None:
        """The last step of creating a run, which exists from then on."""
        self.checksums.record([self.job, *self._site_files()])
        self.checksums.write(self.manifest, json_bytes(manifest))

    def _site_files(self) -> list[Path]:
        """Those of the simulated sites, but for the ledgers and logs, which carry their own checksums."""
        return [file for file in self.path.glob("sites/**/*") if file.suffix in _FIXED and file.is_file()]

    def _reopen(self, setup: "Setup") -> Manifest:
        job = setup.job
        self.check(self.manifest, self.job)
        self._check_digests(setup.digests, "Restore it, or start a new run.")
        self._check_sites(setup)
        # A run may go on with other hardware settings, after running out of memory for instance.
        for name, site in setup.simulation.sites.items():
            file = self.site_file(name)
            local = {"compute": job.compute, "scorer_paths": job.scorer_paths, "policy": site.policy}
            if (changed := (stored := load_toml(file, Site)).model_copy(update=local)) != stored:
                with self.checksums.changing(file):
                    save_toml(file, changed)
        return load_json(self.manifest, Manifest)

    def _check_sites(self, setup: "Setup") -> None:
        """Here damage is one message. At a simulated site it would be a dropout, and the others would pay for it."""
        damaged = self.checksums.damaged(lambda file: file.is_relative_to(self.path / "sites"))
        for name in setup.simulation.sites:
            for rows_file, rows in setup.simulation.rows[name].items():
                file, content = self.site_file(name).with_name(rows_file), rows.model_dump_json().encode()
                if file in damaged and file.parent.is_dir() and self.checksums.fits(file, content):
                    log.warning("%s was damaged, and is written again from the job's data.", file)
                    write_atomically(file, content)
        self.check(*damaged)
        for name in setup.simulation.sites:
            file = self.site_file(name)
            outbound = OutboundLog.of(load_toml(file, Site), file.parent)
            for rows_file in setup.simulation.rows[name]:
                load_json(file.with_name(rows_file), RowSelection)
            _check_ledger(outbound.ledger)
            try:
                outbound.verify()
            except LedgerError:
                raise InputError(
                    f"The log {outbound.path} is damaged, or does not match the ledger beside it. Restore both from "
                    "one copy, or start a new run."
                ) from None
        if mechanism_of(setup.job).trusts_server:
            _check_ledger(Ledger(self.ledger))


def _check_ledger(ledger: Ledger) -> None:
    """A real site is told to use its backups. A run folder has none."""
    try:
        ledger.check()
    except LedgerError:
        raise InputError(
            f"The ledger {ledger.path} is missing, damaged or from a newer Silotune, and a new one would forget what "
            "was spent. Restore the file from a copy, or start a new run."
        ) from None
