"""The sentences that say what an epsilon means are true."""

import math
import re

import pytest

import silotune
from silotune.privacy.statement import best_guess
from tests import jobs


@pytest.mark.parametrize(
    ("epsilon", "delta", "said"),
    [
        (1e-9, 0.0, "at most 51 times in 100"),
        (1.0, 1e-5, "at most 74 times in 100"),
        (2.0, 1e-5, "at most 89 times in 100"),
        (1.0, 0.5, "at most 87 times in 100"),
        (5.0, 1e-5, "at most 994 times in 1,000"),
        (8.0, 1e-5, "at most 9,997 times in 10,000"),
        (1000.0, 1e-5, "almost every time"),
    ],
)
def test_the_odds_are_rounded_up(epsilon, delta, said):
    assert best_guess(epsilon, delta) == said


@pytest.mark.parametrize("delta", [1e-5, 0.1])
def test_the_leakiest_mechanism_with_that_guarantee_does_not_beat_them(delta):
    """It gives the secret away with the chance delta, and otherwise answers by randomised response."""
    for epsilon in (tenths / 10 for tenths in range(1, 90)):
        right = delta + (1 - delta) * math.exp(epsilon) / (1 + math.exp(epsilon))
        times, of = (int(each.replace(",", "")) for each in re.findall(r"[\d,]+", best_guess(epsilon, delta)))
        assert (times - 1) / of < right <= times / of


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"site": {"south": {"epsilon": 1.0}}},
            "at most 99 times in 100. That is at north, which has the largest epsilon.",
        ),
        ({"data": {"unit": None}}, "whether one row was used, guesses right at most 99 times in 100."),
        (
            {"strategy": "fedpower", "privacy": {"mechanism": "powerdp"}},
            "From this run alone, if the server is honest, anyone",
        ),
        (
            {"privacy": {"mechanism": "shared-noise", "epsilon": 2.0}, "training": None, "sites": jobs.SITES},
            "at most 89 times in 100; if all the others collude, it is at most 96 times in 100.",
        ),
    ],
)
def test_a_plan_says_it_with_the_guarantees_condition(tmp_path, model_of, changes, said):
    assert said in silotune.plan(jobs.write_job(tmp_path, model_of("bert"), **changes)).notes[0]


@pytest.mark.parametrize("mechanism", ["none", "weight-noise"])
def test_nothing_is_said_without_a_bound(tmp_path, model_of, mechanism):
    plan = silotune.plan(jobs.write_job(tmp_path, model_of("bert"), privacy={"mechanism": mechanism}))
    assert "odds" not in " ".join(plan.notes)


def test_a_new_site_is_told_its_budget_and_why_jobs_take_so_little_of_it(tmp_path, command):
    jobs.write_notes(tmp_path / "notes.csv")
    given = ["--name", "north", "--model", "m", "--train", "notes.csv", "--unit", "patient", "--size", 50]
    output = command("site", "init", "north", *given, "--text", "{note}", "--label", "triage")[1]
    assert "lifetime budget is epsilon 8, delta 1e-05, for each patient" in output
    assert "The first charge fixes it" in output
    assert "at most 9,997 times in 10,000" in output
    # Epsilon 2 is one Gaussian at 1.997, whose Rényi cost at order 4 is 0.501 of a capacity of 4.912.
    assert "about 9 jobs at epsilon 2. Epsilon 2 takes 10.2% of a lifetime of 8, and not 25.0%" in output
