"""What each task does with a row, a logit and an answer. Nothing here imports PyTorch."""

from collections.abc import Sequence

from silotune.schema.spec import Recipe
from silotune.schema.tasks import traits_of
from silotune.tasks.base import HeadTask, Task
from silotune.tasks.classification import Classification
from silotune.tasks.entities import Entities
from silotune.tasks.generation import Generation
from silotune.tasks.multi_label import MultiLabel
from silotune.tasks.regression import Regression

__all__ = ["HeadTask", "Task", "head_task", "task_named", "task_of"]

_TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, MultiLabel, Generation, Entities, Regression)
}


def task_named(name: str, labels: Sequence[str] = (), range_: Sequence[float] | None = None) -> Task:
    """Raises `InputError` for an unknown name."""
    traits_of(name)
    return _TASKS[name](list(labels), range_)


def task_of(recipe: Recipe) -> Task:
    return task_named(recipe.task, recipe.labels, recipe.range)


def head_task(recipe: Recipe) -> HeadTask:
    task = task_of(recipe)
    assert isinstance(task, HeadTask)
    return task
