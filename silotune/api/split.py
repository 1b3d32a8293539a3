"""Split learning: serving a trunk, and training against one."""

import logging
import secrets
import ssl
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from silotune.api.model_lock import model_lock
from silotune.data.inputs import input_columns
from silotune.errors import InputError, RunError, SilotuneError
from silotune.eval.scorers import load_scorers
from silotune.eval.scores import score
from silotune.io.atomic import write_atomically
from silotune.io.checksums import checksummed_folder
from silotune.io.files import apply_overrides, describe, full_path, load_json, load_toml, read_toml, save_json
from silotune.io.resuming import changed_keys
from silotune.report.split import split_report
from silotune.schema.run import AdapterInfo, Manifest, Status
from silotune.schema.settings import Compute
from silotune.schema.split import Cut, SplitJob
from silotune.schema.split_run import Attacks, Clients, Limits, SplitSummary
from silotune.server_app.adapters import is_whole
from silotune.server_app.folder import RunFolder, held
from silotune.split.card import model_card
from silotune.split.client import Client
from silotune.split.inference import SplitEvaluator, matthews
from silotune.split.jobs import Examples, as_document, load_split_job, read_examples
from silotune.split.layers import trunk_of
from silotune.split.link import Link, check_token, read_file
from silotune.split.server import Access, serving
from silotune.split.trainer import Trainer, batches_of
from silotune.split.transcript import Recorder
from silotune.training.adapter import save_adapter

log = logging.getLogger(__name__)

TRANSCRIPT, ATTACKS = "transcript", "attacks.json"

_MAY_CHANGE: dict[str, Any] = {
    "server": True,
    "compute": True,
    "evaluation": True,
    "training": {"micro_batch_size", "checkpoint_every"},
}


@dataclass(frozen=True)
class SplitResult:
    """The folder, adapter, report and summary of a finished split run."""

    folder: Path
    adapter: Path
    report: Path
    summary: SplitSummary


@contextmanager
def split_serve(
    model: str,
    *,
    listen: str = "127.0.0.1:50051",
    front: int = 1,
    back: int = 1,
    state: str | Path = "split-state",
    cert: str | Path | None = None,
    key: str | Path | None = None,
    clients: str | Path | None = None,
    sessions: int = 4,
    session_mb: int = 4096,
    idle_seconds: float = 900.0,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[str]:
    """Run the middle layers of `model` for split clients until the `with` block ends, and yield the server's address.

    Clients keep at least the first `front` and the last `back` layers.
    """
    try:
        cut, compute = Cut(front=front, back=back), Compute.model_validate({"device": device, "precision": precision})
        limits = Limits(sessions=sessions, session_mb=session_mb, idle_seconds=idle_seconds)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    access = Access(listen, _identity(cert, key), _tokens(full_path(clients)) if clients else None)
    with held(full_path(state)), ExitStack() as stack:
        with model_lock():
            address = stack.enter_context(serving(model, cut, full_path(state), access, limits, compute))
        yield address


@model_lock()
def split_train(
    job: str | Path,
    *,
    local: bool = False,
    record: bool = False,
    data_root: str | Path | None = None,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
    resume: bool = False,
    on_step: Callable[[int, int, float], None] | None = None,
) -> SplitResult:
    """Train a model whose middle layers run on the job's `[server]`, or with `local` on a server that this call starts.

    `record` keeps a transcript for `split_attack`. `on_step` is called with the number of steps done, their total and
    the last loss. Split learning has no formal guarantee.
    """
    loaded, folder = load_split_job(job, data_root, overrides), RunFolder.choose(out, Path(job).stem, resume)
    if resume := resume and folder.manifest.exists():
        folder.check(folder.job)
        loaded = _resumed(folder, loaded, apply_overrides(read_toml(full_path(job)), overrides))
    if record and not loaded.defence.uses_trunk:
        raise InputError("`client-only` sends nothing, so there is nothing to record. Leave out --record.")
    trunk_of(loaded.model, loaded.cut)
    examples = read_examples(loaded)
    with ExitStack() as stack:
        client = stack.enter_context(connected(loaded, folder.path / "server" if local else None))
        evaluator = SplitEvaluator(client, load_scorers(loaded.evaluation, True, {}, client.layers.device))
        run = load_json(folder.manifest, Manifest).run if resume else uuid.uuid4().hex
        if resume:
            folder.check_data(examples.digests, "Restore it, or start a new run.")
        else:
            # Before the folder is made, so that a wrong token or model leaves nothing behind.
            client.open(run)
        stack.enter_context(held(folder.path))
        if not resume:
            RunFolder.choose(folder.path, "", resume=False)
            folder.begin(0o700)
            write_atomically(folder.job, tomli_w.dumps(as_document(loaded)).encode())
            folder.save_manifest(Manifest(run=run, sites=[], simulated=False, data_digests=examples.digests))
        if not (folder.summary.exists() and load_json(folder.summary, SplitSummary).status == "completed"):
            _train(client, evaluator, run, examples, folder, record, on_step)
        elif not is_whole(folder.adapter):
            raise InputError(
                f"{folder.adapter} is missing or damaged, and the server keeps no part of a finished run. Restore it "
                "from a copy, or start a new run."
            )
        write_report(folder)
    return SplitResult(folder.path, folder.adapter, folder.report, load_json(folder.summary, SplitSummary))


@contextmanager
def connected(job: SplitJob, local_state: Path | None) -> Iterator[Client]:
    """With `local_state`, the server is started too, on loopback and with a token of its own."""
    with ExitStack() as stack:
        link, remote, token = None, job.server, None
        if job.defence.uses_trunk:
            if local_state:
                token = secrets.token_hex(32)
                access, limits = Access(tokens={"local": token}), Limits(session_mb=2**30, idle_seconds=1e9)
                address = stack.enter_context(serving(job.model, job.cut, local_state, access, limits, job.compute))
                remote = remote.model_copy(update={"address": address, "ca": None})
            link = Link(remote, token)
            stack.callback(link.close)
        yield Client(job, link)


def open_run(run: str | Path, overrides: Sequence[str] = ()) -> tuple[RunFolder, SplitJob]:
    folder = RunFolder(Path(run))
    if not (folder.job.is_file() and folder.is_split()):
        raise InputError(f"{folder.path} is not the folder of a split run. Give the one that `split train` printed.")
    return folder, load_split_job(folder.job, overrides=overrides)


def changes(began: SplitJob, job: SplitJob) -> list[str]:
    """The keys and tables that differ, apart from those that have no say in what is trained."""
    before, after = began.model_dump(exclude=_MAY_CHANGE), job.model_dump(exclude=_MAY_CHANGE)
    return [key for key in before if before[key] != after[key]]


def write_report(folder: RunFolder) -> None:
    attacks = load_json(folder.path / ATTACKS, Attacks) if (folder.path / ATTACKS).exists() else None
    write_atomically(folder.report, split_report(load_json(folder.summary, SplitSummary), attacks).encode())


def _train(
    client: Client,
    evaluator: SplitEvaluator,
    run: str,
    examples: Examples,
    folder: RunFolder,
    record: bool,
    on_step: Callable[[int, int, float], None] | None,
) -> None:
    job = client.job
    batches = batches_of(examples.train, job.training, job.seed)
    recorder = Recorder(folder.path / TRANSCRIPT, len(batches)) if record else None
    trainer = Trainer(client, run, batches, folder.checkpoint, recorder, on_step)

    def summarise(status: Status, **more: object) -> None:
        known = {key: getattr(job, key) for key in ("model", "task", "defence", "cut")}
        counts = {"rows": len(examples.train), "steps": len(batches), "progress": trainer.progress}
        save_json(folder.summary, SplitSummary.model_validate({"status": status} | known | counts | more))

    def finish() -> dict[str, object]:
        with checksummed_folder(folder.adapter) as partial:
            info = AdapterInfo(recipe=job.recipe, columns=input_columns(job.data.columns), run=run)
            save_adapter(partial, info, client.weights())
            (partial / "README.md").write_text(model_card(job), encoding="utf-8")
        if not examples.test:
            return {}
        measures = evaluator.measure_protected(examples.test)
        return {"metrics": score(measures, "client"), "matthews": matthews(measures)}

    # Scores of an earlier part of the transcript would pass for the whole run's.
    (folder.path / ATTACKS).unlink(missing_ok=True)
    summarise("running")
    try:
        summarise("completed", **trainer.train(finish))
    except KeyboardInterrupt:
        summarise("interrupted")
        log.warning("Stopped. --resume goes on from step %d.", trainer.progress.step)
        raise
    except SilotuneError as error:
        summarise("failed", error=str(error))
        if isinstance(error, RunError):
            raise RunError(
                f"{error} The run in {folder.path} has a checkpoint at step {trainer.progress.step}."
            ) from None
        raise
    if client.link:
        client.link.close(forget=True)


def _resumed(folder: RunFolder, job: SplitJob, given: dict[str, Any]) -> SplitJob:
    """The job that the run began with, and the keys that may change as they are now."""
    began = open_run(folder.path)[1]
    if changed := changed_keys(began.model_dump(exclude=_MAY_CHANGE), job.model_dump(exclude=_MAY_CHANGE), given):
        raise InputError(
            f"The run in {folder.path} began with another `{changed[0]}`. Resume it with the same job and options "
            f"({folder.job} has them all), or start a new run."
        )
    training = began.training.model_copy(update=job.training.model_dump(include=_MAY_CHANGE["training"]))
    return began.model_copy(update={key: getattr(job, key) for key in _MAY_CHANGE} | {"training": training})


def _identity(cert: str | Path | None, key: str | Path | None) -> tuple[bytes, bytes] | None:
    if not (cert or key):
        return None
    if not (cert and key):
        raise InputError("TLS needs both --cert and --key. Give the other too.")
    pair = read_file(key, "the key"), read_file(cert, "the certificate")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password=b"")
    except ssl.SSLError:
        raise InputError(f"{cert} and {key} are not a certificate and its key. Give both as unencrypted PEM.") from None
    return pair


def _tokens(path: Path) -> dict[str, str]:
    tokens = load_toml(path, Clients).tokens
    if len(set(tokens.values())) < len(tokens):
        raise InputError(f"Two clients in {path} share a token. Give each its own.")
    return {name: check_token(token, f"of '{name}' in {path}") for name, token in tokens.items()}
