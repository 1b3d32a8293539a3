"""What a deployed site lets out about its held-out data."""

import json

import pytest

from silotune import InputError
from silotune.eval import evaluator as evaluator
from silotune.protocol import wire
from silotune.schema.messages import Event, Reply
from tests import jobs
from tests.client_app.test_site import MARKER, Operator
from tests.privacy.independent import epsilon_between

NOISY = {"evaluation": "noisy"}
ANSWERS = {"prompt": "{note}", "response": "{triage}", "text": None, "label": None}


@pytest.mark.parametrize("feedback", [None, {"threshold": 2.0, "source": "sites", "factor": 0.6}])
def test_noisy_scores_and_training_share_one_budget(tmp_path, model_of, feedback):
    model = model_of("bert")
    grid = jobs.Federation([jobs.write_hospital(tmp_path / "north", "north", model, policy=NOISY)])
    grid.run_job(jobs.write_remote_job(tmp_path, model, ["north"], rounds=6, feedback=feedback), tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    site = summary["sites"]["north"]
    answers = [wire.unpack(reply.content, Reply)[0].answer for reply in grid.replies]
    charged = sum(event["steps"] for event in site["privacy"]["events"] if event["sample_rate"] == 1)
    assert charged == sum(answer.kind == "evaluated" for answer in answers) >= summary["rounds"]
    assert "refused" not in {answer.kind for answer in answers}
    assert (site["steps"] < 12) == bool(feedback)
    assert (1.0 if feedback else 1.98) < epsilon_between([Event(**e) for e in site["privacy"]["events"]])[0] <= 2.0
    assert site["metrics"]["noise"] > 0
    assert not any("are exact" in caveat for caveat in summary["caveats"])


def test_a_repeated_request_is_free_and_no_more_are_answered_than_were_planned(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy=NOISY)
    first = operator.send("evaluate")
    assert (operator.send("evaluate"), operator.charged()) == (first, 1)
    assert operator.send("evaluate", round=2).scores != first.scores
    assert (operator.send("evaluate", round=0).rule, operator.charged()) == ("evaluation", 2)
    assert [operator.send("train", round=number).steps for number in (1, 2)] == [2, 2]


def test_the_charge_comes_before_the_work(tmp_path, model_of, monkeypatch):
    operator = Operator(tmp_path, model_of("bert"), policy=NOISY)
    monkeypatch.setattr(evaluator.Evaluator, "measure", None)
    assert (operator.send("evaluate").kind, operator.charged()) == ("failed", 1)


def test_without_a_budget_to_charge_no_noisy_score_leaves(tmp_path, model_of):
    operator = Operator(tmp_path, model_of("bert"), policy=NOISY | {"mechanisms": ["none"]})
    assert operator.send("evaluate", job={"privacy": {"mechanism": "none"}}).rule == "evaluation"


@pytest.mark.parametrize("release", ["noisy", "releasable"])
def test_group_names_leave_only_with_releasable_data(tmp_path, model_of, release):
    site = {"policy": {"evaluation": release}, "datasets": {"default": {"group": "fever"}}}
    operator = Operator(tmp_path, model_of("bert"), **site)
    jobs.write_notes(tmp_path / "held-out.csv", extra=[["p", "mild", "routine", 0, MARKER]])
    assert operator.send("evaluate", final=True).scores.accuracy is not None
    assert (MARKER.encode() in operator.raw) == (release == "releasable")


def generating_site(tmp_path, model, **policy):
    return jobs.write_hospital(tmp_path / "north", "north", model, policy=policy, datasets={"default": ANSWERS})


def generation_job(tmp_path, model, **scoring):
    scoring = {"metrics": ["rouge_l"], "max_new_tokens": 2} | scoring
    return jobs.write_remote_job(tmp_path, model, ["north"], task="generation", labels=None, evaluation=scoring)


@pytest.mark.parametrize("release", ["noisy", "releasable"])
def test_generated_text_never_leaves(tmp_path, model_of, monkeypatch, release):
    said = []
    monkeypatch.setattr(
        evaluator, "generate", lambda *given: [said.append(1) or (f"urgent {MARKER}", True) for _ in given[2]]
    )
    grid = jobs.Federation([generating_site(tmp_path, model_of("qwen2"), evaluation=release)])
    grid.run_job(generation_job(tmp_path, model_of("qwen2")), tmp_path / "run")
    assert said
    assert '"rouge_l":' in grid.replies[-2].content["silotune"]["json"]
    assert not [reply for reply in grid.replies if MARKER in str(reply.content["silotune"]) or reply.has_error()]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("scorers", "scoring", "rule"),
    [
        ([], {"metrics": ["toxicity"]}, "scorers: The scorer 'detoxify' is not permitted"),
        ([], {"max_new_tokens": 5000}, "max_length"),
        (["/absent"], {"metrics": ["toxicity"], "toxicity_model": "/absent"}, "does not load here"),
    ],
)
def test_a_scorer_beyond_the_policy_or_the_machine_stops_the_job_at_once(tmp_path, model_of, scorers, scoring, rule):
    grid = jobs.Federation([generating_site(tmp_path, model_of("qwen2"), evaluation="releasable", scorers=scorers)])
    with pytest.raises(InputError, match=rule):
        grid.run_job(generation_job(tmp_path, model_of("qwen2"), **scoring), tmp_path / "run")
    assert [request.metadata.message_type for request in grid.requests] == ["query"]
