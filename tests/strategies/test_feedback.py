import json
import runpy
from pathlib import Path

import dp_accounting
import numpy as np
import pytest

import silotune
from silotune.protocol import wire
from silotune.schema.messages import Reply
from silotune.schema.metrics import Figures, Scores
from silotune.strategies import DomainDPFedAvg
from tests import jobs

EXAMPLE = Path(__file__).parents[2] / "examples/own_server_app.py"
NEVER, ALWAYS = 0.0, 2.0
STILL = {"optimizer": "sgd", "learning_rate": 1e-3, "head_learning_rate": 1e-3, "schedule": "constant"}


def run(tmp_path, model, **changes):
    result = silotune.run(jobs.write_job(tmp_path, model, validation="public.csv", **changes), out=tmp_path / "run")
    return result.summary, [json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("feedback", "factors"),
    [
        ({"threshold": NEVER}, [1, 1, 1, 1]),
        ({"threshold": ALWAYS}, [1, 0.9, 0.81, 0.8]),
        ({"threshold": ALWAYS, "source": "sites"}, [1, 0.9, 0.81, 0.8]),
        ({"threshold": 1e6, "metric": "loss"}, [1, 1, 1, 1]),
        ({"threshold": 0.0, "metric": "loss"}, [1, 0.9, 0.81, 0.8]),
    ],
)
def test_feedback_fires_only_on_the_bad_side_of_its_threshold(tmp_path, model_of, feedback, factors):
    _, rounds = run(tmp_path, model_of("bert"), rounds=8, feedback=feedback | {"floor": 0.8})
    assert [result["noise_factor"] for result in rounds[:4]] == pytest.approx(factors)


def test_the_noise_measured_in_the_next_round_is_lower(tmp_path, model_of):
    model = model_of("bert")
    jobs.write_notes(tmp_path / "public.csv")
    job = jobs.write_remote_job(
        tmp_path,
        model,
        ["north"],
        rounds=8,
        lora={"rank": 16},
        training=STILL,
        data={"text": "{note}", "label": "triage"},
        validation={"file": "public.csv", "patience": 2},
        feedback={"threshold": ALWAYS, "factor": 0.6, "floor": 0.5},
    )
    grid = jobs.Federation([jobs.write_hospital(tmp_path / "north", "north", model)])
    grid.run_job(job, tmp_path / "run")
    deviations = []
    for reply in grid.replies[1:3]:
        tensors = wire.unpack(reply.content, Reply)[1]
        deviations.append(np.concatenate([v.ravel() for name, v in tensors.items() if "lora_B" in name]).std())
    assert deviations[1] / deviations[0] == pytest.approx(0.6, rel=0.05)


def test_feedback_in_every_round_takes_no_site_past_its_budget(tmp_path, model_of):
    summary, _ = run(
        tmp_path,
        model_of("bert"),
        rounds=12,
        feedback={"threshold": ALWAYS, "factor": 0.8, "floor": 0.4},
        domains={"psychiatry": {"epsilon": 0.5}},
        site={"north": {"domain": "psychiatry"}},
    )
    assert summary.stopped_early == "every site has spent its budget"
    for name, budget in (("north", 0.5), ("south", 4.0)):
        privacy = summary.sites[name].privacy
        accountant = dp_accounting.rdp.RdpAccountant([privacy.order])
        for event in privacy.events:
            gaussian = dp_accounting.GaussianDpEvent(event.noise_multiplier)
            accountant.compose(dp_accounting.PoissonSampledDpEvent(event.sample_rate, gaussian), event.steps)
        assert len(privacy.events) > 2
        assert 0.7 * budget < accountant.get_epsilon(privacy.delta) <= privacy.epsilon == budget


def test_a_site_that_retires_leaves_the_others_training(tmp_path, model_of):
    model = model_of("bert")
    files = [jobs.write_hospital(tmp_path / name, name, model) for name in ("north", "south")]

    def north_loses_a_reply_to_a_crash(request, reply):
        """The same round, sent again with other weights, takes what north had kept for later rounds."""
        if request.metadata.group_id == "1" and request.metadata.dst_node_id == 2:
            weights = wire.to_weights(request.content["arrays"])
            for shift in (1e-3, 2e-3):
                request.content["arrays"] = wire.to_record({name: value + shift for name, value in weights.items()})
                jobs.Federation(files).send_and_receive([request])
            reply.metadata.__dict__["_reply_to_message_id"] = request.metadata.message_id
        return reply

    job = jobs.write_remote_job(tmp_path, model, ["north", "south"], rounds=4, server={"quorum": 2})
    jobs.Federation(files, north_loses_a_reply_to_a_crash).run_job(job, tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    north, south = summary["sites"].values()
    assert (summary["status"], summary["rounds"]) == ("completed", 4)
    assert (north["steps"], north["retired_in_round"], north["privacy"]["epsilon"]) == (4, 2, 2.0)
    assert (south["steps"], south["retired_in_round"]) == (8, None)


def test_the_strategy_works_in_a_server_app_of_ones_own(tmp_path, model_of):
    model, names = model_of("bert"), ["north", "south"]
    open_book = {"policy": {"evaluation": "releasable"}}
    grid = jobs.Federation([jobs.write_hospital(tmp_path / name, name, model, **open_book) for name in names])
    job = jobs.write_remote_job(tmp_path, model, names, rounds=5, feedback={"threshold": ALWAYS, "source": "sites"})
    grid.run_job(job, tmp_path / "weights.npz", app=runpy.run_path(str(EXAMPLE))["app"])
    assert np.load(tmp_path / "weights.npz")["classifier.weight"].any()
    answers = [wire.unpack(reply.content, Reply)[0].answer for reply in grid.replies]
    events = [answer for answer in answers if answer.kind == "trained"][-1].account.events
    assert events[1].noise_multiplier == pytest.approx(0.9 * events[0].noise_multiplier)


@pytest.mark.parametrize(
    ("feedback", "fires"),
    [
        ({"metric": "bertscore", "threshold": 0.75}, False),
        ({"metric": "bertscore", "threshold": 0.75, "statistic": "worst"}, True),
        ({"metric": "bertscore", "threshold": 0.1, "statistic": "spread"}, True),
        ({"metric": "bertscore", "threshold": 0.3, "statistic": "spread"}, False),
        ({"metric": "bertscore", "threshold": 0.6, "statistic": "worst", "over": "groups"}, True),
        ({"metric": "toxicity", "threshold": 0.25}, False),
        ({"metric": "toxicity", "threshold": 0.25, "statistic": "worst"}, True),
        ({"metric": "safe_rate", "threshold": 0.99}, False),
    ],
)
def test_any_metric_and_its_fairness_can_drive_feedback(tmp_path, model_of, feedback, fires):
    job = silotune.load_job(
        jobs.write_generation_job(tmp_path, model_of("qwen2"), feedback=feedback | {"source": "sites"})
    )
    assert job.spec().evaluation.each_round == [feedback["metric"]]
    strategy = DomainDPFedAvg(job.spec(), job.feedback)
    north = Scores(bertscore=0.9, toxicity=0.1, groups={"young": Figures(bertscore=0.5)})
    strategy.observe_sites({"north": north, "south": Scores(bertscore=0.7, toxicity=0.3)})
    assert strategy.noise_factor == (0.9 if fires else 1.0)


@pytest.mark.parametrize("source", ["sites", "validation"])
def test_feedback_on_generated_answers_in_a_whole_run(tmp_path, model_of, source):
    feedback = {"metric": "rouge_l", "threshold": ALWAYS, "source": source, "floor": 0.9}
    job = jobs.write_generation_job(tmp_path, model_of("qwen2"), feedback=feedback, validation="public.csv", rounds=3)
    first, second, *_ = silotune.run(job, out=tmp_path / "run").summary.sites["north"].privacy.events
    assert second.noise_multiplier == pytest.approx(0.9 * first.noise_multiplier)
