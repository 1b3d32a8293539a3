import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from silotune.eval.attacks import epsilon_lower_bound, inference, rate
from silotune.eval.scorers import bleu


@pytest.mark.parametrize("digits", [0, 8])
def test_the_auc_and_the_curve_are_those_of_scikit_learn(digits):
    generator = np.random.default_rng(0)
    members, others = generator.normal(0.5, 1, 700).round(digits), generator.normal(0, 1, 900).round(digits)
    found, truth, scores = inference(members, others), [1] * 700 + [0] * 900, np.concatenate([members, others])
    assert found.auc == pytest.approx(roc_auc_score(truth, scores))
    curve = np.column_stack(roc_curve(truth, scores, drop_intermediate=False)[:2])
    assert all(np.abs(curve - point).sum(1).min() < 1e-5 for point in found.roc)


def test_the_intervals_cover_the_truth_and_the_thresholds_are_not_flattered():
    generator, true = np.random.default_rng(0), stats.norm.cdf(0.3 / 2**0.5)
    found = [inference(generator.normal(0.3, 1, 300), generator.normal(0, 1, 300)) for _ in range(200)]
    assert 0.91 < np.mean([each.auc_low <= true <= each.auc_high for each in found]) < 0.99
    blind = [inference(*generator.normal(size=(2, 300))) for _ in range(200)]
    assert np.mean([each.accuracy.value for each in blind]) == pytest.approx(0.5, abs=0.006)
    assert np.mean([each.tpr_at_1_percent.value for each in blind]) == pytest.approx(0.012, abs=0.004)


def test_an_attack_that_gives_everyone_one_score_finds_nothing():
    found = inference(np.zeros(100), np.zeros(100))
    assert (found.auc, found.accuracy.value, found.tpr_at_1_percent.value) == (0.5, 0.5, 0.0)


def test_no_hit_is_no_proof_of_none():
    assert rate(np.zeros(30, bool)).high == pytest.approx(1 - 0.025 ** (1 / 30))


def test_the_epsilon_bound_is_that_of_randomised_response():
    assert epsilon_lower_bound(1000, 300, 150, 1e-5) == 0
    low = stats.binomtest(240, 300, alternative="greater").proportion_ci().low
    assert epsilon_lower_bound(1000, 300, 240, 0.0) == pytest.approx(np.log(low / (1 - low)))
    assert 0 < epsilon_lower_bound(1000, 300, 240, 1e-4) < epsilon_lower_bound(1000, 300, 240, 0.0)
    hits = np.random.default_rng(0).binomial(300, 1 / (1 + np.exp(-1.0)), 200)
    assert np.mean([epsilon_lower_bound(300, 300, int(each), 0.0) > 1 for each in hits]) < 0.08


def test_bleu_counts_words():
    truth = "the record number is 1234567 and the pager is 7654321"
    same, other_numbers, empty = bleu([truth, truth.replace("7", "8"), ""], [truth] * 3)
    assert (same, empty) == (1, 0)
    assert other_numbers < 0.75
