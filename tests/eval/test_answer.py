"""The report's first lines claim no more than the run shows."""

import pytest

from silotune.report.answer import run_answer
from silotune.schema.audit import Audit, Auditing, EpsilonBound, Leak, Memorization, Rate, Stage
from silotune.schema.metrics import Scores
from silotune.schema.run import EarlierRun, Guarantee, SiteSummary, Summary

GOOD = {"macro_f1": 0.8, "accuracy": 0.8, "majority_macro_f1": 0.4, "majority_accuracy": 0.6}


def summary(scores=GOOD, task="classification", **changes):
    privacy = Guarantee(mechanism="dp-sgd", unit="patient", epsilon=2.0, delta=1e-5, statement="epsilon 2")
    counts = dict.fromkeys(("size", "steps", "bytes_down", "bytes_up"), 1)
    given = {"metrics": scores and Scores(**scores), "initial_metrics": Scores(loss=2.0), "privacy": privacy}
    site = SiteSummary(size_declared=True, labels=[], retired_in_round=None, **counts, **given)
    return Summary(
        **{"status": "completed", "model": "m", "task": task, "simulated": False, "sites": {"north": site}} | changes
    )


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (
            summary(),
            "By macro-F1, the model does better than always giving the commonest answer. This run has a proved",
        ),
        (summary(GOOD | {"macro_f1": 0.5, "accuracy": 0.5}), "does no better than always giving the commonest"),
        (summary(GOOD | {"intervals": {"macro_f1": (0.39, 0.9)}}), "too little evidence"),
        (summary(GOOD | {"noise": 0.3}), "too little evidence"),
        (summary({"mae": 3.0, "majority_mae": 2.0}, "regression"), "no better than always giving the middle value"),
        (summary({"loss": 1.5}, "generation"), "By loss, the model does better than it did before training"),
        (summary({"f1": 0.001, "recall": 0.001}, "entities"), "The model is trained."),
        (summary(None), "has not been scored"),
        (summary(status="failed"), "has not finished"),
        (summary(batched=["north"]), "guarantee, on a condition."),
        (summary(earlier=[EarlierRun(run=None, spent={})]), "does not cover the earlier adapter"),
    ],
)
def test_the_verdict(given, said):
    assert said in run_answer(given, None).lead


def audit(secrets=0.0, lower=0.1):
    rate = Rate(value=secrets, low=0.0, high=1.0, of=10)
    stage = Stage(
        round=1, loss=1.0, label_accuracy=None, canaries=[Leak(group="once", prefix=9, exact=rate, any_secret=rate)]
    )
    bound = EpsilonBound(
        sites=["north"], claimed=2.0, delta=1e-5, lower=lower, control=3.0, canaries=9, guesses=9, right=9
    )
    return Audit(settings=Auditing(), model="m", memorization=Memorization(base=stage, final=stage), epsilon=[bound])


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (None, "has no audit"),
        (audit(), "Nothing stands out"),
        (audit(0.3), "a secret from 30%"),
        (audit(lower=2.5), "BROKEN"),
    ],
)
def test_an_audit_with_no_thresholds_still_raises_what_it_found(found, said):
    (line,) = dict(run_answer(summary(), found).facts)["To look into"]
    assert said in line
