"""What every task answers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from silotune.data.cells import Row, listed
from silotune.data.record import Example, Record
from silotune.schema.columns import Columns
from silotune.schema.tasks import TaskName, Traits, outputs_of, traits_of
from silotune.tasks.measures import Measures, Tallies
from silotune.tasks.prediction import Prediction

if TYPE_CHECKING:
    from torch import Tensor

Thresholds = Mapping[str, float]
"""By label, the probability from which it is given."""
TargetReader = Callable[[Row, str], dict[str, Any]]
"""From a row and its text to the fields of a `Record` that hold its answer."""
Outputs = Any
"""The head's logits: `[rows, outputs]`, or for a task on tokens a list with `[tokens, outputs]` for each row."""


@dataclass(frozen=True)
class Task(ABC):
    labels: list[str]
    range: Sequence[float] | None = None

    name: ClassVar[TaskName]
    model_class: ClassVar[str]
    """What follows `AutoModelFor` in the class that loads the result."""
    peft_type: ClassVar[str]
    pipeline: ClassVar[str]

    @property
    def traits(self) -> Traits:
        return traits_of(self.name)

    @property
    def outputs(self) -> list[str]:
        return outputs_of(self.name, self.labels)

    def supervised(self, columns: Columns) -> list[str]:
        """The outputs that a data set with these columns trains."""
        return self.outputs

    def bounded(self, tallies: Tallies) -> Tallies:
        """Those of each row's tallies that a noisy release holds, with values from 0 to 1."""
        return tallies

    @abstractmethod
    def squared_norm(self, supervised: Sequence[str]) -> float:
        """The most that one row's `bounded` tallies can have, leaving out the loss and the metrics of answers."""


class HeadTask(Task):
    """A task whose answers come from a linear layer on top of the model."""

    problem_type: ClassVar[str | None]
    card_result: ClassVar[str]
    """The model card's code, from `logits` to what it prints."""

    def target_columns(self, columns: Columns) -> list[tuple[str, str]]:
        """The columns that hold the answers, each with the setting that names it."""
        key = self.traits.targets[0]
        return [(key, getattr(columns, key) or key)]

    def default_targets(self) -> dict[str, Any]:
        """The keys of `[data]` that spell out where the answers are looked for, if none says."""
        key = self.traits.targets[0]
        return {key: key}

    @abstractmethod
    def reader(self, columns: Columns) -> TargetReader:
        """It raises `UnusableRowError`, and never sees a second row."""

    @abstractmethod
    def counts(self, records: Sequence[Record], columns: Columns) -> dict[str, int]:
        """How often each label occurs."""

    def warnings(self, records: Sequence[Record]) -> list[str]:
        """For whoever holds the records."""
        ignored = Counter(name for record in records for name in record.ignored)
        names = listed((name for name, _ in ignored.most_common()), 5)
        return [f"Passed over, as they are not among `labels`: {names}, {ignored.total():,} times."] if ignored else []

    @abstractmethod
    def errors(self, logits: "Tensor", examples: Sequence[Example], weights: "Tensor") -> "Tensor":
        """The gradient of the loss by the logits. `weights` are the class weights, one for each label."""

    @abstractmethod
    def measure(self, examples: Sequence[Example], outputs: Outputs, thresholds: Thresholds) -> Measures: ...

    @abstractmethod
    def baseline(self, measures: Measures) -> Measures:
        """The same rows under a model that reads no text, and knows only how their answers are distributed."""

    @abstractmethod
    def predict(self, example: Example, output: np.ndarray, thresholds: Thresholds) -> Prediction: ...

    def thresholds(self, probability: float) -> dict[str, float] | None:
        """One threshold for every label that can have one. None if there is no such label."""
        return None
