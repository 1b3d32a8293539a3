"""Scoring trained weights on held-out examples."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.metrics import f1_score

from silotune.data.record import UNSUPERVISED, Example
from silotune.schema.messages import LabelScores, Scores
from silotune.schema.settings import Metric
from silotune.training.architecture import Weights
from silotune.training.inference import class_logits, token_losses
from silotune.training.learner import Learner


def score(learner: Learner, weights: Weights, examples: Sequence[Example]) -> Scores:
    if not examples:
        return Scores()
    if learner.recipe.task == "generation":
        return Scores(loss=_finite(np.concatenate(token_losses(learner, weights, examples)).mean()))
    logits = class_logits(learner, weights, examples)
    if learner.recipe.task == "classification":
        return single_label(logits, np.array([example.record.label for example in examples]))
    return multi_label(logits, np.array([example.record.flags for example in examples]), learner.recipe.labels)


def single_label(logits: np.ndarray, truth: np.ndarray) -> Scores:
    ours, majority = _compare(truth, logits.argmax(1)), _majority(truth)
    loss = -log_softmax(logits, axis=1)[np.arange(len(truth)), truth].mean()
    return _scores(loss, [ours], [majority], None)


def multi_label(logits: np.ndarray, flags: np.ndarray, labels: Sequence[str]) -> Scores:
    """Each label is scored as a two-class task on the rows that have it; the totals are means over the labels."""
    known = flags != UNSUPERVISED
    columns = {label: (column, known[:, column]) for column, label in enumerate(labels) if known[:, column].any()}
    if not columns:
        return Scores()
    ours = {label: _compare(flags[rows, c], (logits[rows, c] > 0).astype(int)) for label, (c, rows) in columns.items()}
    majority = [_majority(flags[rows, column]) for column, rows in columns.values()]
    loss = -log_expit(np.where(flags == 1, logits, -logits))[known].mean()
    return _scores(loss, list(ours.values()), majority, ours)


def goodness(scores: Scores | None, metric: Metric) -> float | None:
    """The metric, signed so that higher is better."""
    value = getattr(scores, metric, None)
    return None if value is None else signed(value, metric)


def signed(value: float, metric: Metric) -> float:
    return -value if metric == "loss" else value


def _scores(
    loss: float, ours: list[LabelScores], majority: list[LabelScores], labels: dict[str, LabelScores] | None
) -> Scores:
    return Scores(
        loss=_finite(loss),
        accuracy=float(np.mean([each.accuracy for each in ours])),
        macro_f1=float(np.mean([each.macro_f1 for each in ours])),
        majority_accuracy=float(np.mean([each.accuracy for each in majority])),
        majority_macro_f1=float(np.mean([each.macro_f1 for each in majority])),
        labels=labels,
    )


def _compare(truth: np.ndarray, predicted: np.ndarray) -> LabelScores:
    macro_f1 = f1_score(truth, predicted, average="macro", zero_division=0.0)
    return LabelScores(accuracy=float((truth == predicted).mean()), macro_f1=float(macro_f1))


def _majority(truth: np.ndarray) -> LabelScores:
    return _compare(truth, np.full_like(truth, np.bincount(truth).argmax()))


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
