"""Exact scores of some weights on held-out records, for someone who holds those records."""

from collections.abc import Mapping, Sequence

from silotune.data.record import Record
from silotune.errors import InputError
from silotune.eval.evaluator import AnswerCache, Evaluator
from silotune.eval.fairness import by_group, spreads
from silotune.eval.scorers import load_scorers
from silotune.eval.scores import score
from silotune.schema.calibration import Calibration
from silotune.schema.job import Job
from silotune.schema.run import Evaluation, SiteEvaluation
from silotune.server_app.simulation import Simulation
from silotune.tasks.measures import Measures
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import shared_cache
from silotune.training.hardware import choose_device
from silotune.training.learner import Learner


def held_out(simulation: Simulation) -> dict[str, list[Record]]:
    if not simulation.held_out:
        raise InputError("The job has no held-out rows on this machine. Give its sites `test` files, or set `holdout`.")
    return simulation.held_out


def left_out(simulation: Simulation) -> list[str]:
    """A note for each site that has held-out rows which a comparison does not score."""
    return [
        f"{count:,} held-out rows of {site} are not scored, because a site trains on their units."
        for site, records in simulation.held_out.items()
        if (count := len(records) - len(simulation.unseen[site]))
    ]


class Examiner:
    """Loads the job's scorers at once, so that one that will not load costs no work."""

    def __init__(self, job: Job) -> None:
        self._job, self._answers = job, AnswerCache()
        self._scorers = load_scorers(job.evaluation, True, job.scorer_paths, choose_device(job.compute))

    def measure(self, weights: Weights, records: Sequence[Record], calibration: Calibration | None = None) -> Measures:
        job, architecture = self._job, Architecture.of(self._job)
        examples = [example for example in architecture.encoder(job.training).encode(records) if example]
        learner = Learner(load_backbone(architecture, job.compute), job, shared_cache(architecture, job.compute))
        return Evaluator(learner, self._scorers, self._answers, calibration).measure(weights, examples)

    def evaluation(self, measures: Mapping[str, Measures]) -> Evaluation:
        scoring = self._job.evaluation
        scores = {name: score(each, name) for name, each in measures.items()}
        sites = {
            name: SiteEvaluation(
                rows=len(each.records),
                units=len({record.unit for record in each.records}),
                answers=min(len(each.records), scoring.answers) if scoring.wanted() else 0,
                metrics=scores[name],
            )
            for name, each in measures.items()
        }
        return Evaluation(
            sites=sites,
            fairness=spreads(scores),
            group_fairness=spreads(by_group(scores)),
            scorers=scoring.scorers(),
            labels=self._job.labels,
        )
