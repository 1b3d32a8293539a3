"""Scores that a site can release under differential privacy: bounded sums over units, with Gaussian noise.

A unit adds the mean of its rows' tallies, as one vector. The plan clips that vector, so the guarantee does not rest on
the bounds here being right. Counts are among the sums, since the true number of units is private too.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from silotune.data.record import Example
from silotune.eval.evaluator import Evaluator
from silotune.eval.metrics import figures
from silotune.eval.scores import to_scores
from silotune.io.logs import trace
from silotune.privacy.plan import Plan
from silotune.schema.metrics import Scores
from silotune.schema.spec import Recipe
from silotune.tasks import task_of
from silotune.tasks.measures import CLASSES, FLAGS, Tallies
from silotune.training.architecture import Weights
from silotune.training.learner import Unit

log = logging.getLogger(__name__)

MAX_LOSS = 5.0
"""A row's loss counts for no more than this."""


def unit_norm(recipe: Recipe, final: bool, labels: Sequence[str]) -> float:
    """The longest that a unit's vector can be. A mean takes two places of at most 1."""
    return math.sqrt(task_of(recipe).squared_norm(labels) + 2 * (1 + len(recipe.evaluation.wanted(final))))


def noisy_scores(
    evaluator: Evaluator, weights: Weights, units: Sequence[Unit], plan: Plan, labels: Sequence[str]
) -> Scores:
    """`labels` are those that the site supervises. The data reaches the result only through `plan.add_noise`."""
    empty = evaluator.measure(weights, [])
    layout = {key: rows.shape[1:] for key, rows in task_of(evaluator.learner.recipe).bounded(empty.tallies).items()}
    sizes = [math.prod(shape) for shape in layout.values()]
    released = plan.add_noise(clipped_total(evaluator, weights, plan.sample(units), plan, sum(sizes))).double().numpy()

    parts = np.split(released, np.cumsum(sizes)[:-1])
    sums = {key: part.reshape(1, *shape) for (key, shape), part in zip(layout.items(), parts, strict=True)}
    totals = {key: part.clip(min=0) for key, part in sums.items()}
    everyone = evaluator.learner.recipe.labels
    if FLAGS in totals:
        totals[FLAGS][:, [label not in labels for label in everyone]] = 0.0
    for mean in (total for total in totals.values() if total.shape == (1, 2)):
        mean[0, 0] = mean[0].min()
    # A rate over rows that noise alone could account for says nothing.
    found = figures(totals, everyone, empty.width, least=6 * plan.noise_deviation)
    found["loss"] *= MAX_LOSS
    count = max(1.0, float(totals["loss"][0, 1]))
    noise = plan.noise_deviation / count
    if CLASSES in sums:
        # Every count that is raised to zero adds a bias, and with many classes most counts are near zero.
        found["accuracy"] = (sums[CLASSES][..., 0].sum(-1) / count).clip(0, 1)
        noise *= math.sqrt(len(everyone))
    return to_scores(found, everyone).model_copy(update={"noise": noise})


def clipped_total(evaluator: Evaluator, weights: Weights, units: Sequence[Unit], plan: Plan, size: int) -> torch.Tensor:
    task = task_of(evaluator.learner.recipe)

    def vectors(rows: Sequence[Example]) -> torch.Tensor:
        return _bounded(task.bounded(evaluator.measure(weights, rows, every_answer=True).tallies))

    def share(unit: torch.Tensor) -> torch.Tensor:
        return plan.clip_and_sum(unit.mean(0, keepdim=True), torch.ones(1))

    total = torch.zeros(size, dtype=torch.float64)
    if not evaluator.learner.isolated:
        for block in vectors([row for unit in units for row in unit]).split(list(map(len, units))) if units else ():
            total += share(block)
        return total
    # As in training, neither rounding nor an error may tie one unit to another.
    for unit in units:
        try:
            total += share(torch.cat([vectors([row]) for row in unit]))
        except Exception as error:
            log.error("A unit could not be scored, and counts as zero: %s", trace(error))
    return total


def _bounded(tallies: Tallies) -> torch.Tensor:
    total, count = tallies["loss"].T
    loss = np.column_stack([total / np.maximum(count, 1) / MAX_LOSS, count > 0])
    columns = [rows.reshape(len(rows), -1) for rows in (tallies | {"loss": loss}).values()]
    return torch.from_numpy(np.hstack(columns).clip(0, 1)).float()
