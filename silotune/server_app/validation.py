"""The server's public validation set. It is the only reason for the server to load the backbone."""

from silotune.data.partition import take_units
from silotune.data.readers.table import read_table
from silotune.data.records import to_records
from silotune.errors import InputError
from silotune.eval.evaluator import AnswerCache, Evaluator
from silotune.eval.scorers import Scorer, load_scorers
from silotune.eval.scores import score
from silotune.schema.job import Job, Validation
from silotune.schema.metrics import Scores, main_metric
from silotune.server_app.partitions import check_groups
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import FrozenCache
from silotune.training.hardware import choose_device
from silotune.training.learner import Learner


class Validator:
    def __init__(self, job: Job, settings: Validation) -> None:
        self.metric = settings.metric or main_metric(job.task)
        self.patience = settings.patience
        self._job, self._architecture = job, Architecture.of(job)
        proxy = job.feedback.metric if job.feedback and job.feedback.source == "validation" else None
        self.scoring = job.evaluation.also(self.metric, proxy)
        own = {key: getattr(settings, key) or None for key in ("unit", "unit_pattern", "group")}
        columns = settings.over(job.data).model_copy(update=own)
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

    def score(self, weights: Weights, *, final: bool = False) -> Scores:
        learner = Learner(load_backbone(self._architecture, self._job.compute), self._job, self._cache)
        measures = Evaluator(learner, self.scorers(final), self._answers).measure(weights, self._examples)
        return score(measures, "validation", intervals=final)
