"""The server's public validation set. It is the only reason for the server to load the backbone."""

from silotune.data.records import to_records
from silotune.data.table import read_table
from silotune.eval.scores import score
from silotune.schema.errors import InputError
from silotune.schema.job import Job, Validation
from silotune.schema.messages import Scores
from silotune.schema.settings import Metric
from silotune.training.architecture import Architecture, Weights
from silotune.training.backbone import load_backbone
from silotune.training.cache import FrozenCache
from silotune.training.learner import Learner


class Validator:
    def __init__(self, job: Job, settings: Validation) -> None:
        self.metric: Metric = settings.metric or ("loss" if job.task == "generation" else "macro_f1")
        self.patience = settings.patience
        self._job, self._architecture = job, Architecture.of(job)
        columns = settings.over(job.data).model_copy(update={"unit": None, "unit_pattern": None})
        records = to_records(read_table(settings.file, columns), columns, job.task, job.labels, strict=True).records
        encoded = self._architecture.encoder(job.training).encode(records)
        self._examples = [example for example in encoded if example is not None]
        if not self._examples:
            raise InputError(f"The validation file {settings.file} has no usable rows. Check its columns.")
        self._cache = FrozenCache(job.compute.cache_mb // 4)

    def score(self, weights: Weights) -> Scores:
        learner = Learner(load_backbone(self._architecture, self._job.compute), self._job, self._cache)
        return score(learner, weights, self._examples)
