"""A run from its first message to its adapter, leaving a true status however it ends."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

import safetensors.numpy
from flwr.serverapp import Grid

from silotune.data.cells import fold
from silotune.data.template import parse_template
from silotune.schema.columns import Columns
from silotune.schema.errors import RunError, SilotuneError
from silotune.schema.files import save_json, write_atomically
from silotune.schema.job import Job
from silotune.schema.metrics import Scores
from silotune.schema.progress import watcher
from silotune.schema.run import AdapterInfo, Manifest, Progress, Status, Summary
from silotune.schema.spec import Recipe
from silotune.server_app.board import round_log
from silotune.server_app.card import model_card
from silotune.server_app.checkpoint import Checkpoint
from silotune.server_app.folder import RunFolder
from silotune.server_app.rounds import Rounds
from silotune.server_app.setup import Setup
from silotune.server_app.summary import summarise
from silotune.strategies import DomainDPFedAvg, FedPower, FedSVD, FFALoRA, PowerDP, SiteFedAvg
from silotune.training.adapter import save_adapter


class Run:
    def __init__(self, grid: Grid, setup: Setup, folder: RunFolder, manifest: Manifest) -> None:
        self._grid, self._job, self._folder, self._manifest = grid, setup.job, folder, manifest
        self._strategy = _strategy(setup, folder, manifest.run)
        self._validator = setup.validator
        self._rounds = Rounds(grid, self._strategy, setup.validator)
        saved = folder.checkpoint.exists()
        self._checkpoint = Checkpoint.load(folder.checkpoint) if saved else Checkpoint(setup.weights)
        self._strategy.restore(self._checkpoint.progress.strategy, dict(self._checkpoint.server))

    def conduct(self) -> Summary:
        try:
            self._save_summary("running")
            self._train()
            return self._finish()
        except (KeyboardInterrupt, SystemExit):
            self._save_summary("interrupted")
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, SilotuneError) else f"{type(error).__name__}: {error}"
            self._save_summary("failed", cause)
            raise

    def _train(self) -> None:
        self._strategy.enrol(self._grid)
        self._check_feedback()
        watcher().started(self._strategy.spec, self._checkpoint.progress.history)
        if not self._checkpoint.progress.history and self._job.scores_its_start:
            initial = self._rounds.evaluate(0, self._checkpoint.weights, final=True)
            self._checkpoint = replace(self._checkpoint, progress=Progress(initial=initial))
        done = len(self._checkpoint.progress.history)
        with round_log(self._folder.tensorboard if self._job.tensorboard else None, done + 1) as log:
            for _ in range(done, self._job.rounds):
                if self._rounds.reason_to_stop(self._checkpoint.progress):
                    break
                checkpoint = self._rounds.play(self._checkpoint)
                log(checkpoint.progress.history[-1])
                if self._job.keep_rounds:
                    file = self._folder.round_weights(len(checkpoint.progress.history))
                    write_atomically(file, safetensors.numpy.save(checkpoint.weights))
                checkpoint.save(self._folder.checkpoint)
                self._checkpoint = checkpoint
                self._save_summary("running")
                watcher().finished_round(checkpoint.progress.history[-1])

    def _check_feedback(self) -> None:
        feedback = self._job.feedback
        if not feedback or feedback.source != "sites":
            return
        scoring = [member.enrolled for member in self._strategy.members.values() if member.enrolled.evaluates]
        if not scoring:
            raise RunError("[feedback] needs the sites' scores, and no site releases any. Use a validation file.")
        noisy = all(site.account and site.account.score_noise for site in scoring)
        if noisy and (feedback.metric == "auroc" or feedback.over == "groups"):
            raise RunError("The sites release only noisy sums, which give no AUROC and no groups. Change [feedback].")

    def _finish(self) -> Summary:
        checkpoint, folder = self._checkpoint, self._folder
        progress = checkpoint.progress
        if not any(site.steps and not site.dropped for result in progress.history for site in result.sites.values()):
            raise RunError("No site had any budget left, so nothing was trained. Start a new run.")
        weights = checkpoint.best or checkpoint.weights
        chosen = progress.history[(progress.best_round or len(progress.history)) - 1]
        scores = {name: site.metrics for name, site in chosen.sites.items() if site.metrics}
        expected = sum(member.enrolled.evaluates for member in self._strategy.members.values())
        if chosen.round < self._job.rounds or len(scores) < expected:
            scores |= self._rounds.evaluate(chosen.round, weights, final=True)
        ending = {
            "stopped_early": self._rounds.reason_to_stop(progress),
            "validation": self._validator.score(weights, final=True) if self._validator else None,
        }
        summary = self._summary("completed", scores).model_copy(update=ending)

        partial = folder.adapter.with_name(".adapter.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        save_adapter(partial, _adapter_info(self._job, self._manifest.run), weights)
        (partial / "README.md").write_text(model_card(self._job, summary), encoding="utf-8")
        shutil.rmtree(folder.adapter, ignore_errors=True)
        partial.rename(folder.adapter)
        folder.write_report(summary)
        save_json(folder.summary, summary)
        return summary

    def _summary(self, status: Status, scores: Mapping[str, Scores]) -> Summary:
        return summarise(self._job, self._manifest, self._strategy, self._checkpoint.progress, scores, status)

    def _save_summary(self, status: Status, error: str | None = None) -> None:
        history = self._checkpoint.progress.history
        latest = {name: site.metrics for result in history for name, site in result.sites.items() if site.metrics}
        write_atomically(self._folder.metrics, "".join(f"{result.model_dump_json()}\n" for result in history).encode())
        save_json(self._folder.summary, self._summary(status, latest).model_copy(update={"error": error}))


def _strategy(setup: Setup, folder: RunFolder, run: str) -> SiteFedAvg:
    job, simulated = setup.job, {name: str(folder.site_file(name)) for name in setup.simulation.sites}
    if job.privacy.mechanism == "powerdp":
        return PowerDP(setup.spec, folder.ledger, run=run, simulated=simulated)
    if job.strategy == "fedavg":
        return SiteFedAvg(setup.spec, run=run, simulated=simulated)
    kind = {each.name: each for each in (DomainDPFedAvg, FedPower, FFALoRA, FedSVD)}[job.strategy]
    return kind(setup.spec, job.feedback, run=run, simulated=simulated)


def _adapter_info(job: Job, run: str) -> AdapterInfo:
    """Of the column keys, only those that say how to read an input."""
    inputs = job.first_columns.model_dump(include={"text", "text_pair", "prompt", "messages"}, exclude_unset=True)
    # A map on another column, the unit's above all, may hold identifiers.
    read = {fold(name) for key in inputs.keys() - {"messages"} for name in parse_template(inputs[key], key).columns}
    inputs["map"] = {column: values for column, values in job.first_columns.map.items() if fold(column) in read}
    return AdapterInfo(
        recipe=Recipe(**{key: getattr(job, key) for key in Recipe.model_fields}), columns=Columns(**inputs), run=run
    )
