import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from silotune.data.partition import spread_over_units
from silotune.data.record import Record
from silotune.eval.fairness import by_group, spreads
from silotune.eval.scores import resample, score, weighted
from silotune.schema.metrics import Figures, Scores
from silotune.tasks.classification import single_label
from silotune.tasks.multi_label import multi_label

LABELS = list("abcd")


def classified(truth, logits, units=None, groups=None):
    records = [
        Record(row, str(units[row] if units else row), label=int(label), group=groups and groups[row])
        for row, label in enumerate(truth)
    ]
    return single_label(records, np.array(logits, dtype="f"), LABELS[: np.shape(logits)[1]])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("uneven", [False, True])
def test_classification_metrics_equal_those_of_scikit_learn(classes, uneven):
    chance = np.random.default_rng(classes)
    truth = chance.integers(classes, size=200)
    # Each row of logits occurs twice, so that there are ties.
    logits = np.tile(chance.normal(size=(100, classes)) + np.eye(classes)[truth[:100]], (2, 1)).astype("f")
    weights = chance.integers(4, size=200) if uneven else np.ones(200)
    ours = {key: value[0] for key, value in weighted(classified(truth, logits), weights[None].astype(float)).items()}
    chances, said, options = softmax(logits.astype(float), axis=1), logits.argmax(1), {"sample_weight": weights}
    commonest = np.full(200, np.bincount(truth, weights).argmax())
    theirs = {
        "accuracy": metrics.accuracy_score(truth, said, **options),
        "macro_f1": metrics.f1_score(truth, said, average="macro", **options),
        "auroc": metrics.roc_auc_score(truth, chances[:, 1] if classes == 2 else chances, multi_class="ovr", **options),
        "loss": metrics.log_loss(truth, chances, **options),
        "majority_accuracy": metrics.accuracy_score(truth, commonest, **options),
        "majority_macro_f1": metrics.f1_score(truth, commonest, average="macro", **options),
    }
    if classes == 2:
        theirs |= clinical(truth, said, chances[:, 1], **options)
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs)
    cells = [[ours[f"confusion/{true}/{column}"] for column in range(classes)] for true in range(classes)]
    assert cells == metrics.confusion_matrix(truth, said, **options).tolist()


def clinical(truth, said, risks, **options):
    return {
        "sensitivity": metrics.recall_score(truth, said, **options),
        "specificity": metrics.recall_score(truth, said, pos_label=0, **options),
        "ppv": metrics.precision_score(truth, said, **options),
        "npv": metrics.precision_score(truth, said, pos_label=0, **options),
        "auprc": metrics.average_precision_score(truth, risks, **options),
    }


def test_each_label_equals_scikit_learn_on_the_rows_that_have_it():
    chance = np.random.default_rng(0)
    flags, logits = chance.integers(-1, 2, size=(150, 3)), chance.normal(size=(150, 3))
    flags[:, 2] = -1
    records = [Record(row, str(row), flags=tuple(each)) for row, each in enumerate(flags)]
    scores = score(multi_label(records, logits + flags, LABELS[:3]), "north")
    assert list(scores.labels) == ["a", "b"]
    for column, ours in enumerate(scores.labels.values()):
        rows = flags[:, column] >= 0
        truth, values = flags[rows, column], (logits + flags)[rows, column]
        theirs = clinical(truth, values > 0, values) | {
            "macro_f1": metrics.f1_score(truth, values > 0, average="macro"),
            "accuracy": metrics.accuracy_score(truth, values > 0),
            "auroc": metrics.roc_auc_score(truth, values),
        }
        assert {key: ours.measured()[key] for key in theirs} == pytest.approx(theirs)
    assert scores.auroc == pytest.approx(np.mean([each.auroc for each in scores.labels.values()]))
    assert scores.loss == pytest.approx(metrics.log_loss(flags[flags >= 0], expit(logits + flags)[flags >= 0]))


def test_what_the_rows_do_not_define_is_absent_and_not_zero():
    one_class = score(classified([0, 0, 0], [[1, 0, 0]] * 3), "north")
    assert (one_class.macro_f1, one_class.auroc) == (None, None)
    assert score(classified([], np.zeros((0, 2))), "north") == Scores()
    assert score(classified([0, 1], [[1, 0]] * 2, units=["p", "p"]), "north").intervals == {}
    assert score(classified([0, 1], [[np.nan, 0]] * 2), "north").loss is None


def test_an_interval_has_the_binomial_width_and_copies_of_a_patients_rows_do_not_narrow_it():
    truth, logits = [0] * 300 + [1] * 100, [[1, 0]] * 400
    low, high = score(classified(truth, logits), "north").intervals["accuracy"]
    margin = 1.96 * (0.75 * 0.25 / 400) ** 0.5
    assert (low, high) == pytest.approx((0.75 - margin, 0.75 + margin), abs=0.006)
    copied = classified(truth * 9, logits * 9, units=list(range(400)) * 9)
    assert score(copied, "north").intervals["accuracy"] == pytest.approx((low, high))


def test_two_models_share_their_resamplings():
    truth = [0, 1] * 50
    always, never = (resample(classified(truth, [row] * 100), "north")["accuracy"] for row in ([1, 0], [0, 1]))
    assert always.std() > 0.03
    assert np.allclose(always + never, 1)


def test_groups_and_the_worst_of_them():
    scores = score(classified([0, 0, 0, 1], [[1, 0]] * 4, groups=["x", "x", "y", "y"]), "north")
    assert {name: group.accuracy for name, group in scores.groups.items()} == {"x": 1.0, "y": 0.5}
    found = spreads(by_group({"north": scores}))["accuracy"]
    assert (found.mean, found.worst, found.worst_at, found.spread) == (0.75, 0.5, "north: y", 0.5)


def test_the_worst_loss_or_toxicity_is_the_highest():
    found = spreads({"a": Figures(loss=1.0, toxicity=0.3, safe_rate=0.7), "b": Figures(loss=2.0, safe_rate=0.9)})
    assert {metric: each.worst_at for metric, each in found.items()} == {"loss": "b", "toxicity": "a", "safe_rate": "a"}


def test_answers_are_spread_over_units():
    records = [Record(row, "large" if row < 50 else str(row)) for row in range(55)]
    assert len({records[at].unit for at in spread_over_units(records, 6)}) == 6
    assert spread_over_units(records, 99) == list(range(55))
