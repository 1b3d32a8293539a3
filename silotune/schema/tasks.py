"""The tasks, and what a job file's keys must know of each. `silotune.tasks` has what each one does."""

from dataclasses import dataclass
from typing import Literal, get_args

from silotune.errors import InputError
from silotune.schema.metrics import ANSWER_METRICS, ClassMetric, ClinicalMetric, Metric, SpanMetric, ValueMetric

TaskName = Literal["classification", "multi-label", "generation", "entities", "regression"]


@dataclass(frozen=True)
class Traits:
    targets: tuple[str, ...]
    """The keys of `[data]` that can name the answers of a task with a head. The first is the usual one."""
    metrics: tuple[Metric, ...]
    """The first is the headline."""
    least_labels: int = 0
    """With 0, the task takes none."""
    generates: bool = False
    exclusive: bool = False
    """A row has exactly one of the labels."""
    independent: bool = False
    """Each label is a yes or a no of its own, and a site may supervise only some."""
    per_token: bool = False
    numeric: bool = False
    """The answer is a number in the job's `range`."""

    @property
    def classifies(self) -> bool:
        """Whether a whole text gets a probability for each label."""
        return self.exclusive or self.independent

    @property
    def pools(self) -> bool:
        """Whether the head reads one vector for a whole text."""
        return not (self.generates or self.per_token)


_OF_CLASSES: tuple[Metric, ...] = (*get_args(ClassMetric), "loss", *get_args(ClinicalMetric))
_TRAITS: dict[str, Traits] = {
    "classification": Traits(("label",), _OF_CLASSES, least_labels=2, exclusive=True),
    "multi-label": Traits(("labels", "codes"), _OF_CLASSES, least_labels=1, independent=True),
    "generation": Traits((), ("loss", *ANSWER_METRICS), generates=True),
    "entities": Traits(("spans",), (*get_args(SpanMetric), "loss"), least_labels=1, per_token=True),
    "regression": Traits(("label",), (*get_args(ValueMetric), "loss"), numeric=True),
}


def traits_of(task: str) -> Traits:
    if task not in _TRAITS:
        raise InputError(f"There is no task {task!r}. Choose from {', '.join(_TRAITS)}.")
    return _TRAITS[task]


def outputs_of(task: str, labels: list[str]) -> list[str]:
    """The name of each row of the head. For entities, label `n` begins at row `2n + 1` and goes on at `2n + 2`."""
    traits = traits_of(task)
    if traits.per_token:
        return ["O", *(f"{place}-{label}" for label in labels for place in "BI")]
    return ["value"] if traits.numeric else labels
