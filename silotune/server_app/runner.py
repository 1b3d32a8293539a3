"""A run from its first message to its adapter, leaving a true status however it ends."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import safetensors.numpy
from flwr.serverapp import Grid

from silotune.data.inputs import input_columns
from silotune.errors import InputError, RunError, SilotuneError
from silotune.io.atomic import write_atomically
from silotune.io.checksums import checksummed_folder
from silotune.io.disk import require_room_for_round, writing
from silotune.io.files import json_bytes, save_json
from silotune.privacy.mechanisms import mechanism_of
from silotune.progress import watcher
from silotune.protocol import wire
from silotune.protocol.enrolment import backbone_of
from silotune.protocol.records import Records
from silotune.schema.metrics import NOT_FROM_SUMS, Scores
from silotune.schema.run import AdapterInfo, Manifest, Progress, Status, Summary
from silotune.server_app.adapters import CARD, is_whole
from silotune.server_app.card import model_card
from silotune.server_app.checkpoint import Checkpoint
from silotune.server_app.earlier import spent_in
from silotune.server_app.folder import RunFolder
from silotune.server_app.rounds import Rounds
from silotune.server_app.setup import Setup
from silotune.server_app.summary import summarise
from silotune.server_app.tensorboard import round_log
from silotune.strategies import DomainDPFedAvg, FedPower, FedSVD, FFALoRA, PowerDP, SiteFedAvg
from silotune.training.adapter import load_calibration, load_weights, save_adapter
from silotune.training.architecture import Architecture, Weights
from silotune.training.identity import backbone_digest

log = logging.getLogger(__name__)


def run_job(grid: Grid, setup: Setup, folder: RunFolder, resume: bool, records: Path | None = None) -> Summary:
    """Train the job, or finish what a resumed run has left to do. `records` is a federation's folder of them."""
    with folder.open(setup, resume) as manifest:
        summary = folder.last_summary()
        completed = summary if summary and summary.status == "completed" else None
        if completed and not completed.undelivered and is_whole(folder.adapter) and _has_metrics(folder, completed):
            folder.write_report(completed)
            return completed
        checkpoint = Checkpoint.newest(folder.checkpoint, setup.weights, summary.rounds if summary else None)
        checkpoint = checkpoint.for_text(Architecture.of(setup.job))
        kept = Records(None if manifest.simulated else records or folder.records)
        run = Run(grid, setup, folder, manifest, kept, checkpoint)
        if completed and completed.rounds == len(checkpoint.progress.history):
            return run.complete(completed)
        return run.run()


def _has_metrics(folder: RunFolder, summary: Summary) -> bool:
    try:
        folder.check(folder.metrics)
        return len(folder.history()) == summary.rounds
    except InputError:
        return False


class Run:
    def __init__(
        self, grid: Grid, setup: Setup, folder: RunFolder, manifest: Manifest, records: Records, checkpoint: Checkpoint
    ) -> None:
        self._grid, self._job, self._folder, self._manifest = grid, setup.job, folder, manifest
        self._strategy = _strategy(setup, folder, manifest.run)
        self._strategy.roster.records = records
        self._validator = setup.validator
        self._rounds = Rounds(grid, self._strategy, setup.validator)
        self._checkpoint = checkpoint
        self._strategy.restore(self._checkpoint.progress.strategy, dict(self._checkpoint.server))

    def run(self) -> Summary:
        self._folder.checksums.forget(self._folder.summary, self._folder.metrics)
        try:
            self._save_summary("running")
            self._train()
            return self._finish()
        except (KeyboardInterrupt, SystemExit):
            self._save_ending("interrupted")
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, SilotuneError) else f"{type(error).__name__}: {error}"
            self._save_ending("failed", cause)
            raise

    def complete(self, summary: Summary) -> Summary:
        """Write again what a finished run has lost, and send its adapter to the sites that missed it."""
        folder = self._folder
        if not is_whole(folder.adapter):
            weights = self._checkpoint.best or self._checkpoint.weights
            if summary.calibration and self._validator and (calibrated := self._validator.calibrate(weights)):
                weights = calibrated[0]
            self._write_adapter(summary, weights)
        if summary.undelivered:
            arrays = wire.to_record(load_weights(folder.adapter, self._strategy.architecture))
            self._strategy.calibration = load_calibration(folder.adapter)
            missed = self._strategy.deliver(self._grid, arrays, summary.undelivered)
            summary = summary.model_copy(update={"undelivered": missed})
        self._save_result(summary)
        return summary

    def _train(self) -> None:
        self._strategy.enrol(self._grid, self._waiting)
        self._save_summary("running")
        self._check_backbone()
        self._check_feedback()
        watcher().started(self._strategy.spec, self._checkpoint.progress.history)
        if not self._checkpoint.progress.history and self._job.scores_its_start:
            initial = self._strategy.evaluate_round(self._grid, 0, self._checkpoint.weights, final=True)
            self._checkpoint = replace(self._checkpoint, progress=Progress(initial=initial))
        done = len(self._checkpoint.progress.history)
        with round_log(self._folder.tensorboard if self._job.tensorboard else None, done + 1) as logged:
            for _ in range(done, self._job.rounds):
                if self._rounds.reason_to_stop(self._checkpoint.progress):
                    break
                require_room_for_round(self._folder.checkpoint.parent, self._strategy.architecture.size)
                checkpoint = self._rounds.play(self._checkpoint)
                logged(checkpoint.progress.history[-1])
                if self._job.keep_rounds:
                    file = self._folder.round_weights(len(checkpoint.progress.history))
                    self._folder.checksums.write(file, safetensors.numpy.save(checkpoint.weights))
                checkpoint.save(self._folder.checkpoint)
                self._checkpoint = checkpoint
                self._save_summary("running")
                watcher().finished_round(checkpoint.progress.history[-1])

    def _waiting(self, what: str) -> None:
        watcher().waiting(what)
        self._save_summary("running", waiting=what)

    def _check_backbone(self) -> None:
        theirs = backbone_of(self._strategy.members)
        if self._validator and theirs and theirs != backbone_digest(self._job.model):
            raise InputError(f"The server's copy of '{self._job.model}' is not the sites'. Use the same files.")

    def _check_feedback(self) -> None:
        feedback = self._job.feedback
        if not feedback or feedback.source != "sites":
            return
        scoring = [member for member in self._strategy.members.values() if member.evaluates]
        if not scoring:
            raise RunError("[feedback] needs the sites' scores, and no site releases any. Use a validation file.")
        noisy = all(site.account and site.account.score_noise for site in scoring)
        if noisy and (feedback.metric in NOT_FROM_SUMS or feedback.over == "groups"):
            raise RunError(
                "The sites' noisy sums give no groups, AUROC, AUPRC or calibration error. Change [feedback]."
            )

    def _finish(self) -> Summary:
        checkpoint = self._checkpoint
        progress = checkpoint.progress
        if not any(site.steps and not site.dropped for result in progress.history for site in result.sites.values()):
            raise RunError("No round had a usable update, because budgets or sites ran out. Start a new run.")
        weights = checkpoint.best or checkpoint.weights
        chosen = progress.history[(progress.best_round or len(progress.history)) - 1]
        scores = {name: site.metrics for name, site in chosen.sites.items() if site.metrics}
        expected = sum(member.evaluates for member in self._strategy.members.values())
        validation = None
        if self._validator and (calibrated := self._validator.calibrate(weights)):
            (weights, self._strategy.calibration, validation), scores = calibrated, {}
        elif self._validator:
            validation = self._validator.score(weights, final=True)
        if self._job.calibration.has_target and not (
            self._strategy.calibration and self._strategy.calibration.thresholds
        ):
            log.warning("No threshold was chosen, because an answer had too few rows. Use `silotune calibrate`.")
        if chosen.round < self._job.rounds or len(scores) < expected:
            scores |= self._strategy.evaluate_round(self._grid, chosen.round, weights, final=True)
        ending = {"stopped_early": self._rounds.reason_to_stop(progress), "validation": validation}
        summary = self._summary("completed", scores).model_copy(update=ending)

        self._write_adapter(summary, weights)
        if not self._manifest.simulated:
            missed = self._strategy.deliver(self._grid, wire.to_record(weights))
            summary = summary.model_copy(update={"undelivered": missed})
        self._save_result(summary)
        return summary

    def _save_result(self, summary: Summary) -> None:
        folder = self._folder
        folder.checksums.write(folder.metrics, self._metrics())
        folder.write_report(summary)
        folder.checksums.write(folder.summary, json_bytes(summary))

    def _write_adapter(self, summary: Summary, weights: Weights) -> None:
        adapter = self._folder.adapter
        if adapter.exists() and not is_whole(adapter):
            # What looks like damage may be someone's edit.
            names = (adapter.with_name(f"adapter-damaged-{number}") for number in count(1))
            with writing(adapter):
                aside = adapter.rename(next(name for name in names if not name.exists()))
            log.warning("The adapter was damaged or changed, and is written again. The old one is now %s.", aside)
        info = AdapterInfo(
            recipe=self._job.recipe(),
            columns=input_columns(self._job.first_columns),
            run=self._manifest.run,
            spent=spent_in(summary),
            earlier=summary.earlier,
        )
        with checksummed_folder(adapter) as partial:
            save_adapter(partial, info, weights, calibration=summary.calibration)
            (partial / CARD).write_text(model_card(self._job, summary), encoding="utf-8")

    def _summary(self, status: Status, scores: Mapping[str, Scores]) -> Summary:
        return summarise(self._job, self._manifest, self._strategy, self._checkpoint.progress, scores, status)

    def _save_ending(self, status: Status, error: str | None = None) -> None:
        """What stopped the run may stop this too, and is the error to report."""
        with suppress(OSError, SilotuneError):
            self._save_summary(status, error)

    def _metrics(self) -> bytes:
        lines = (f"{result.model_dump_json()}\n" for result in self._checkpoint.progress.history)
        return "".join(lines).encode()

    def _save_summary(self, status: Status, error: str | None = None, waiting: str | None = None) -> None:
        history = self._checkpoint.progress.history
        latest = {name: site.metrics for result in history for name, site in result.sites.items() if site.metrics}
        write_atomically(self._folder.metrics, self._metrics())
        summary = self._summary(status, latest).model_copy(update={"error": error, "waiting": waiting})
        save_json(self._folder.summary, summary)


def _strategy(setup: Setup, folder: RunFolder, run: str) -> SiteFedAvg:
    job, simulated = setup.job, {name: str(folder.site_file(name)) for name in setup.simulation.sites}
    if mechanism_of(job).trusts_server:
        return PowerDP(setup.spec, folder.ledger, run=run, simulated=simulated)
    if job.strategy == "fedavg":
        return SiteFedAvg(setup.spec, run=run, simulated=simulated)
    kind = {each.name: each for each in (DomainDPFedAvg, FedPower, FFALoRA, FedSVD)}[job.strategy]
    return kind(setup.spec, job.feedback, run=run, simulated=simulated)
