import math

import numpy as np
import pytest

from silotune.eval.scores import multi_label, single_label


def test_single_label_scores_and_the_majority_baseline():
    logits = np.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8], [0.2, 0.8]])
    scores = single_label(logits, np.array([0, 0, 0, 1]))
    assert (scores.accuracy, scores.majority_accuracy) == (0.75, 0.75)
    assert scores.macro_f1 == pytest.approx((4 / 5 + 2 / 3) / 2)
    assert scores.majority_macro_f1 == pytest.approx(6 / 7 / 2)
    assert scores.loss == pytest.approx(-(3 * math.log(0.8) + math.log(0.2)) / 4)


def test_a_label_is_scored_only_on_the_rows_that_have_it():
    logits = np.array([[1.0, 1.0, 1.0], [-1.0, 1.0, 1.0], [1.0, -1.0, 1.0]])
    scores = multi_label(logits, np.array([[1, 0, -1], [0, 1, -1], [-1, 1, -1]]), ["a", "b", "c"])
    assert {label: each.accuracy for label, each in scores.labels.items()} == pytest.approx({"a": 1, "b": 1 / 3})
    assert scores.macro_f1 == pytest.approx((1 + 0.25) / 2)
