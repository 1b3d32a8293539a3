"""The server's public validation set. It is the only reason for the server to load the backbone."""

from silotune.data.partition import take_units
from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.eval.calibrating import cross_fitted, fit_exactly
from silotune.eval.evaluator import AnswerCache, Evaluator
from silotune.eval.scorers import Scorer, load_scorers
from silotune.eval.scores import score
from silotune.schema.calibration import Calibration
from silotune.schema.job import Job, Validation
from silotune.schema.metrics import Scores
from silotune.server_app.partitions import check_groups
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import FrozenCache
from silotune.training.calibration import folded
from silotune.training.hardware import choose_device
from silotune.training.inference import class_logits
from silotune.training.learner import Learner


class Validator:
    def __init__(self, job: Job, settings: Validation) -> None:
        self.metric = settings.metric or job.traits.metrics[0]
        self.patience = settings.patience
        self._job, self._architecture = job, Architecture.of(job)
        proxy = job.feedback.metric if job.feedback and job.feedback.source == "validation" else None
        self.scoring = job.evaluation.also(self.metric, proxy)
        columns = settings.columns(job.data)
        table = read_table(settings.file, columns)
        self.digest = table.digest()
        records = to_records(table, columns, job.task, job.labels, strict=True).records
        check_groups("The validation file", columns, records)
        records = take_units(records, settings.max_units, job.data_seed) if settings.max_units else records
        encoded = self._architecture.encoder(job.training).encode(records)
        self._examples = [example for example in encoded if example is not None]
        if not self._examples:
            raise InputError(f"The validation file {settings.file} has no usable rows. Check its columns.")
        self._cache, self._answers = FrozenCache(job.compute.cache_mb // 4), AnswerCache()

    def scorers(self, final: bool = True) -> dict[str, Scorer]:
        return load_scorers(self.scoring, final, self._job.scorer_paths, choose_device(self._job.compute))

    def calibrate(self, weights: Weights) -> tuple[Weights, Calibration, Scores] | None:
        """The calibrated weights with their scores here, if the job wants that and the file is large enough."""
        job, examples = self._job, self._examples
        if not (job.traits.classifies and job.calibration.enabled):
            return None
        logits = class_logits(self._learner(), weights, examples)
        if (fitted := fit_exactly(job, logits, [example.record for example in examples], "validation")) is None:
            return None
        return *folded(job, self._architecture, weights, fitted), score(
            cross_fitted(job, logits, examples), "validation"
        )

    def _learner(self) -> Learner:
        return Learner(load_backbone(self._architecture, self._job.compute), self._job, self._cache)

    def score(self, weights: Weights, *, final: bool = False) -> Scores:
        measures = Evaluator(self._learner(), self.scorers(final), self._answers).measure(weights, self._examples)
        return score(measures, "validation", intervals=final)
