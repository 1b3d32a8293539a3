"""One run of one arm: trained if it is not finished, and scored if it is not scored."""

import hashlib
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from silotune.client_app.embedded import embedded_sites
from silotune.errors import InputError
from silotune.eval.scores import Samples, resample
from silotune.io.atomic import write_atomically
from silotune.io.files import load_json, save_json
from silotune.progress import watcher
from silotune.runtime.embedded import run_embedded
from silotune.schema.audit import Audit
from silotune.schema.job import Job
from silotune.schema.metrics import CLINICAL_METRICS, METRICS, Metric, Scoring
from silotune.schema.run import Round, Summary
from silotune.schema.study import Compare, Trial
from silotune.server_app.folder import RunFolder
from silotune.server_app.jobs import as_document
from silotune.server_app.setup import prepare
from silotune.studies.arms import ArmPlan, alone_at
from silotune.studies.audits.runner import run_audit, save_in_run
from silotune.studies.audits.subject import of_simulation
from silotune.studies.evaluation import Examiner, held_out, left_out
from silotune.tasks import head_task
from silotune.tasks.measures import Measures
from silotune.training.adapter import load_calibration, load_weights
from silotune.training.architecture import Architecture

_FOR_EACH_LABEL = [metric for metric in METRICS if metric not in CLINICAL_METRICS]


@dataclass(frozen=True)
class Outcome:
    samples: dict[str, Samples]
    """By site."""
    runs: list[tuple[Summary, list[Round]]]
    """None for the base model, one for each site where they train alone, and otherwise one."""


class Trials:
    """An arm's runs. Making it checks the arm's job, files and scorers, and writes nothing."""

    def __init__(self, arm: ArmPlan, folder: Path, metric: Metric, target: float | None) -> None:
        self.arm, self._folder = arm, folder / "arms" / arm.name
        self._job = _for_training(arm.job, None if target is None else metric)
        setup = prepare(self._job)
        setup.load_scorers(for_sites=True)
        self._digests, self._start = setup.digests, setup.weights
        self._scored = arm.job.model_copy(update={"evaluation": arm.job.evaluation.also(metric)})
        self.scorers = self._scored.evaluation.scorers()
        Examiner(self._scored)
        self._held_out = {site: setup.simulation.unseen[site] for site in held_out(setup.simulation)}
        self._left_out = left_out(setup.simulation)
        if empty := [site for site, records in self._held_out.items() if not records]:
            raise InputError(f"Every held-out unit of '{empty[0]}' is trained on at some site. Hold out others.")

    def outcome(self, number: int, seeds: int) -> Outcome:
        folder = self._folder / f"seed-{number + 1}"
        job = self._job.model_copy(update={"seed": (self._job.seed + number) % 2**32})
        only: list[str | None] = [*self._held_out] if self.arm.kind == "alone" else [None]
        runs = {site: RunFolder(folder / (f"at-{site}" if site else "run")) for site in only}
        if self.arm.kind == "untrained":
            runs = {}
        file, digest = folder / "trial.json", self._digest(job)
        trial = load_json(file, Trial) if file.exists() else None
        finished = trial is not None and trial.digest == digest and all(r.summary.exists() for r in runs.values())
        name = self.arm.name + (f", run {number + 1} of {seeds}" if seeds > 1 and runs else "")
        watcher().comparing(f"{name}: finished earlier" if finished else name)
        if trial is None or not finished:
            folder.mkdir(parents=True, exist_ok=True)
            for site, run in runs.items():
                _train(alone_at(job, site) if site else job, run)
            trial = Trial(digest=digest, samples=self._score(folder, runs))
            write_atomically(file, trial.model_dump_json().encode())
        samples = {
            site: {key: np.array(values, dtype=float) for key, values in each.items()}
            for site, each in trial.samples.items()
        }
        return Outcome(samples, [(load_json(run.summary, Summary), run.history()) for run in runs.values()])

    def audit(self) -> Audit:
        """Of the first run, which must be finished, and be one model."""
        run = RunFolder(self._folder / "seed-1" / "run")
        job = self._job.model_copy(update={"evaluation": self._scored.evaluation})
        if run.audit.exists() and (earlier := load_json(run.audit, Audit)).settings == job.audit:
            return earlier
        watcher().comparing(f"{self.arm.name}: audit")
        found = run_audit(of_simulation(run, job), job.audit)
        save_in_run(found, run)
        return found

    def _digest(self, job: Job) -> str:
        settings = job.model_dump(mode="json", exclude={"compute", "tensorboard", "audit", "keep_rounds"})
        parts = [settings, self._scored.evaluation.model_dump(), self._digests, *self._left_out]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _score(self, folder: Path, runs: dict[str | None, RunFolder]) -> dict[str, dict[str, list[float | None]]]:
        examiner, architecture = Examiner(self._scored), Architecture.of(self._job)
        measures: dict[str, Measures] = {}
        for site, records in self._held_out.items():
            run = runs.get(site, runs.get(None))
            weights = load_weights(run.adapter, architecture) if run else self._start
            calibration = load_calibration(run.adapter) if run else None
            measures[site] = examiner.measure(
                weights, records, calibration.without_thresholds() if calibration else None
            )
            # A new head always says the first label, which any arm would beat by saying the commonest.
            if not run and not self._job.scores_its_start:
                measures[site] = head_task(self._job).baseline(measures[site])
        save_json(folder / "evaluation.json", examiner.evaluation(measures))
        return {
            site: {
                key: [round(value, 6) if math.isfinite(value) else None for value in values.tolist()]
                for key, values in resample(each, site).items()
                if (key in METRICS or key.partition("/")[0] in _FOR_EACH_LABEL) and math.isfinite(values[0])
            }
            for site, each in measures.items()
        }


def _for_training(job: Job, tracked: Metric | None) -> Job:
    """The runs measure only what steers them, and `tracked`. The rest is measured once they are over, so that it can
    change without training again."""
    scoring = job.evaluation.also(tracked).model_copy(update={"metrics": []})
    steering = scoring.also(*job.steering_metrics).wanted()
    idle = tuple(metric for metric in ("bertscore", "toxicity") if metric not in steering)
    scoring = Scoring(**{key: value for key, value in scoring if not key.startswith(idle)})
    # Scoring more often would change a job whose scores steer it, or cost it budget.
    steered = job.feedback is not None and job.feedback.source == "sites"
    fixed = steered or any(site.release == "noisy" for site in job.sites.values())
    server = job.server.model_copy(update={"evaluate_every": 1} if tracked and not fixed else {})
    return job.model_copy(update={"evaluation": scoring, "server": server, "compare": Compare()})


def _train(job: Job, run: RunFolder) -> None:
    resume = run.manifest.exists()
    if not resume:
        # A run has spent nothing until it has a manifest.
        shutil.rmtree(run.path, ignore_errors=True)
    given = as_document(job)
    job = Job.model_validate(given)
    with embedded_sites():
        run_embedded(run.resumed(job, given) if resume else job, run, resume)
