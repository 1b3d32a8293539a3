"""The run folder: claiming one, reopening one, and where its files are."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from silotune.privacy.ledger import Ledger
from silotune.schema.errors import InputError
from silotune.schema.files import load_json, load_toml, save_json, save_toml, write_atomically
from silotune.schema.job import Job
from silotune.schema.run import Manifest
from silotune.schema.site import Site
from silotune.server_app.jobs import job_toml
from silotune.server_app.setup import Setup
from silotune.server_app.simulation import ROWS_FILE

DEMO_DATA = "synthetic-data"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.manifest = self.path / "run.json"
        self.job = self.path / "job.toml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoints" / "latest.safetensors"
        self.adapter = self.path / "adapter"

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

    def site_file(self, name: str) -> Path:
        return self.path / "sites" / name / "site.toml"

    @contextmanager
    def open(self, setup: Setup, resume: bool) -> Iterator[Manifest]:
        """Hold the folder for one process, having created the run in it or checked that it is the same run."""
        lock = FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another process is running in {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            self._check(resume)
            yield self._reopen(setup) if resume else self._create(setup)
        finally:
            lock.release()

    def _check(self, resume: bool) -> None:
        if resume and not self.manifest.is_file():
            raise InputError(f"{self.path} holds no run to resume. Check --out, or leave out --resume.")
        if resume or not self.path.exists():
            return
        if self.manifest.exists():
            raise InputError(f"{self.path} holds another run. Continue it with --resume, or choose another --out.")
        if not self.path.is_dir() or any(entry.name not in (_LOCK, DEMO_DATA) for entry in self.path.iterdir()):
            raise InputError(f"{self.path} is not an empty folder. Choose another --out.")

    def _create(self, setup: Setup) -> Manifest:
        simulation = setup.simulation
        self.checkpoint.parent.mkdir()
        write_atomically(self.job, job_toml(setup.job).encode())
        for name, site in simulation.sites.items():
            file = self.site_file(name)
            file.parent.mkdir(parents=True)
            save_toml(file, site)
            write_atomically(file.with_name(ROWS_FILE), simulation.rows[name].model_dump_json().encode())
            Ledger.create(file.with_name(site.ledger))
        manifest = Manifest(
            run=uuid.uuid4().hex,
            sites=list(setup.spec.budgets),
            simulated=bool(simulation.sites),
            data_digests=simulation.digests,
            shared_records=simulation.shared,
        )
        save_json(self.manifest, manifest)
        return manifest

    def _reopen(self, setup: Setup) -> Manifest:
        manifest, began, job = load_json(self.manifest, Manifest), load_toml(self.job, Job), setup.job
        if changed := [
            key for key in Job.model_fields if key != "compute" and getattr(began, key) != getattr(job, key)
        ]:
            raise InputError(
                f"The run in {self.path} began with another `{changed[0]}`. Resume it with the same job and options "
                f"({self.job} has them all), or start a new run."
            )
        for source, digest in setup.simulation.digests.items():
            if manifest.data_digests.get(source) != digest:
                raise InputError(f"{source} has changed since the run began. Restore it, or start a new run.")
        # A run may go on with other hardware settings, after running out of memory for instance.
        for name in setup.simulation.sites:
            file = self.site_file(name)
            save_toml(file, load_toml(file, Site).model_copy(update={"compute": job.compute}))
        return manifest
