import csv
import json
import shutil

import numpy as np
import pytest

import silotune
from silotune.client_app import training_round
from silotune.eval.scores import interval
from silotune.schema.study import MEAN
from silotune.studies.statistics import over_runs
from silotune.training.stacks.bert import BertStack
from tests import jobs
from tests.server_app.test_runs import StopAfter

FEEDBACK = {"threshold": 2.0, "source": "sites", "floor": 0.8}


def resolved(result, arm, run="run", seed=1):
    return silotune.load_job(result.folder / "arms" / arm / f"seed-{seed}" / run / "job.toml")


def test_the_usual_arms_answer_whether_joining_pays(tmp_path, model_of, command):
    # North has seen only urgent notes, so by itself it learns nothing.
    site = {"north": {"train": "urgent.csv"}}
    job = jobs.write_job(tmp_path, model_of("bert"), patients=500, rounds=5, site=site, privacy={"epsilon": 8.0})
    jobs.write_notes(tmp_path / "urgent.csv", 0, extra=[[n, "severe chest", "urgent", 1, 0] for n in range(20)])
    code, out, err = command("compare", job, "--target", 0.6)
    assert (code, err) == (0, "")
    folder = tmp_path / "runs/job-compare"
    arms = json.loads((folder / "comparison.json").read_text())["arms"]
    assert list(arms) == ["base", "alone", "alone-non-private", "pooled", "non-private", "job"]
    assert [arms[name]["figures"]["north"]["macro_f1"]["job_is"] for name in ("base", "alone")] == ["better"] * 2
    assert next(line for line in out.splitlines() if line.split()[:2] == ["north", "alone"]).split()[-1] == "yes"
    assert arms["alone"]["guarantees"] == arms["job"]["guarantees"] != arms["non-private"]["guarantees"]
    assert arms["pooled"]["figures"][MEAN]["macro_f1"]["value"] == pytest.approx(arms["pooled"]["curve"][-1], abs=1e-5)

    own, base, plain = (arms[name]["figures"][MEAN]["macro_f1"]["value"] for name in ("job", "base", "non-private"))
    assert arms["job"]["gain_kept"]["macro_f1"]["value"] == pytest.approx((own - base) / (plain - base))
    summary = json.loads((folder / "arms/job/seed-1/run/summary.json").read_text())
    assert own == pytest.approx(summary["fairness"]["macro_f1"]["mean"], abs=1e-5)
    first = next(number for number, value in enumerate(arms["job"]["curve"], 1) if value >= 0.6)
    a_round = sum(site["bytes_up"] + site["bytes_down"] for site in summary["sites"].values()) / 5
    assert arms["job"]["to_target"] == {"rounds": first, "bytes": first * a_round}
    rows = list(csv.DictReader((folder / "comparison.csv").open(encoding="utf-8-sig")))
    (row,) = (row for row in rows if (row["arm"], row["site"], row["metric"]) == ("job", MEAN, "macro_f1"))
    assert (float(row["value"]), float(row["rounds_to_target"])) == pytest.approx((own, first), abs=1e-6)


def test_pooled_trains_on_every_sites_rows_and_labels(tmp_path, model_of, monkeypatch):
    site = {"north": {"labels": {"=acute": "urgent"}}, "south": {"labels": ["fever"], "unit": ""}}
    job = jobs.write_job(
        tmp_path, model_of("bert"), task="multi-label", labels=["=acute", "fever"], site=site, rounds=1
    )
    seen, train = [], training_round.train
    monkeypatch.setattr(training_round, "train", lambda *given: seen.append(given) or train(*given))
    result = silotune.compare(job, out=tmp_path / "study", overrides=['compare.arms=["pooled"]'])
    ((_, _, units, _, _, labels, _),) = seen
    assert (len(units), sum(map(len, units)), labels) == (40 + 60, 120, ["=acute", "fever"])
    assert resolved(result, "pooled").training.batch_size == 8 + 12
    labels = {row["label"] for row in csv.DictReader((result.folder / "comparison.csv").open(encoding="utf-8-sig"))}
    assert labels == {"", "'=acute", "fever"}


def test_ablations_strategies_sweeps_and_arms_of_ones_own(tmp_path, model_of):
    asked = {"arms": ["job", "head"], "ablations": True, "strategies": ["fedavg"], "epsilons": [0.5]}
    asked["set"] = {"head": ["training.mode=head"]}
    tables = {"feedback": FEEDBACK, "privacy": {"scales": {"a": 2.0}}, "site": {"north": {"epsilon": 1.0}}}
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=1, compare=asked, **tables)
    result = silotune.compare(job, out=tmp_path / "study")
    found = {}
    for name in result.comparison.arms:
        arm = resolved(result, name)
        found[name] = (*arm.spec().budgets.values(), bool(arm.feedback), arm.privacy.scales.a, arm.training.mode)
    assert found == {
        "job": (1, 4, True, 2, "lora"),
        "head": (1, 4, True, 2, "head"),
        "uniform-budget": (1, 1, True, 2, "lora"),
        "static-noise": (1, 4, False, 2, "lora"),
        "uniform-scales": (1, 4, True, 1, "lora"),
        "fedavg": (1, 4, False, 1, "lora"),
        "epsilon-0.5": (0.5, 0.5, True, 2, "lora"),
    }


def test_an_ablation_that_changes_nothing_is_left_out_and_named(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=1, compare={"arms": ["job"], "ablations": True})
    comparison = silotune.compare(job, out=tmp_path / "study").comparison
    assert (list(comparison.arms), sum("same as the job" in note for note in comparison.notes)) == (["job"], 3)


def test_a_restart_goes_on_where_it_stopped_and_seeds_keep_the_split(tmp_path, model_of):
    asked = {"arms": ["base", "non-private", "job"], "seeds": 2}
    split = {"train": "all.csv", "sites": 2}
    job = jobs.write_job(tmp_path, model_of("bert"), sites=(), split=split, holdout=0.3, rounds=2, compare=asked)
    jobs.write_notes(tmp_path / "all.csv", 80)

    def steps(*overrides):
        counter = StopAfter(1000)
        result = silotune.compare(job, out=tmp_path / "study", watcher=counter, overrides=overrides)
        return 1000 - counter.left, result

    with pytest.raises(KeyboardInterrupt):
        silotune.compare(job, out=tmp_path / "study", watcher=StopAfter(8 + 8 + 5))
    taken, result = steps()
    assert taken == 4 + 8
    assert steps() == (0, result)
    assert steps("compare.seeds=3")[0] == 16
    assert [resolved(result, "job", seed=seed).seed for seed in (1, 2)] == [0, 1]
    assert len({path.read_text() for path in result.folder.glob("arms/*/*/run/sites/site-1/rows.json")}) == 1
    with pytest.raises(silotune.InputError, match="began with another `lora`"):
        steps("lora.rank=3")
    jobs.write_notes(tmp_path / "all.csv", 80, seed=1)
    with pytest.raises(silotune.InputError, match="has changed"):
        steps()


def test_a_restart_notices_every_input_and_retrains_only_what_is_gone(tmp_path, model_of):
    job = jobs.write_generation_job(tmp_path, model_of("qwen2"), rounds=1, validation="public.csv")

    def steps(*overrides):
        counter = StopAfter(1000)
        arguments = {"out": tmp_path / "study", "overrides": ['compare.arms=["job"]', *overrides]}
        return silotune.compare(job, watcher=counter, **arguments).comparison, 1000 - counter.left

    assert steps()[1] == 4
    scorer = [f"evaluation.bertscore_model={model_of('roberta')}", "evaluation.bertscore_layer=2"]
    comparison, taken = steps('evaluation.metrics=["bertscore"]', *scorer)
    assert (taken, "bertscore" in comparison.arms["job"].figures[MEAN]) == (0, True)
    shutil.rmtree(tmp_path / "study/arms/job/seed-1/run")
    assert steps()[1] == 4
    jobs.write_notes(tmp_path / "public.csv", 31)
    with pytest.raises(silotune.InputError, match=r"public\.csv has changed"):
        steps()


@pytest.mark.parametrize("labels", [["routine", "urgent"], ["urgent", "routine"]])
def test_the_base_of_a_classifier_is_the_commonest_answer(tmp_path, model_of, labels):
    job = jobs.write_job(tmp_path, model_of("bert"), sites=["north"], labels=labels, compare={"arms": ["base"]})
    rows = [[n, "chest", "urgent" if n < 2 else "routine", 0, 0] for n in range(10)]
    jobs.write_notes(tmp_path / "north-test.csv", 0, extra=rows)
    base = silotune.compare(job, out=tmp_path / "study").comparison.arms["base"].figures[MEAN]
    assert (base["accuracy"].value, base["auroc"].value) == (0.8, 0.5)


def test_a_target_leaves_feedback_alone_and_is_not_judged_on_some_of_the_sites(tmp_path, model_of, command):
    tables = {"feedback": FEEDBACK, "server": {"evaluate_every": 2}, "site": {"north": {"release": "none"}}}
    job = jobs.write_job(tmp_path, model_of("bert"), **tables)
    code, out, _ = command("compare", job, "--arm", "job", "--arm", "alone", "--target", 0.01, "--out", "study")
    assert (code, out.count("not scored at every site")) == (0, 2)
    history = (tmp_path / "study/arms/job/seed-1/run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["noise_factor"] for line in history] == [1, 1, 0.9]


def test_tuning_reaches_the_arms_that_must_match_and_its_absence_is_noted(tmp_path, model_of):
    tuned = {"job": ["lora.rank=3"], "pooled": ["training.batch_size=4"]}
    asked = {"arms": ["job", "alone", "pooled", "non-private"], "set": tuned}
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=1, compare=asked)
    result = silotune.compare(job, out=tmp_path / "study")
    assert (resolved(result, "alone", "at-north").lora.rank, resolved(result, "pooled").training.batch_size) == (3, 4)
    assert any("may not suit them: non-private." in note for note in result.comparison.notes)


def test_a_difference_with_no_interval_gets_no_verdict(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=1, compare={"arms": ["base", "job"]})
    jobs.write_notes(tmp_path / "north-test.csv", 1)
    base = silotune.compare(job, out=tmp_path / "study").comparison.arms["base"]
    assert base.figures[MEAN]["accuracy"].job_is == "no interval"


def test_arms_on_the_same_model_share_the_cache_of_its_frozen_layers(tmp_path, model_of, monkeypatch):
    embedded, embed = [], BertStack.embed
    monkeypatch.setattr(BertStack, "embed", lambda *given: embedded.extend(given[1].examples) or embed(*given))
    job = jobs.write_job(tmp_path, model_of("bert"), lora={"layers": 1}, compare={"arms": ["job", "non-private"]})
    silotune.compare(job, out=tmp_path / "study")
    notes = [example.ids for example in embedded if example.record.text]
    assert 100 < len(notes) < 1.1 * len(set(notes))


def test_generation_arms(tmp_path, model_of):
    asked = {"arms": ["base", "weight-noise", "job"], "metric": "rouge_l"}
    job = jobs.write_generation_job(tmp_path, model_of("qwen2"), rounds=1, compare=asked)
    arms = silotune.compare(job, out=tmp_path / "study").comparison.arms
    assert [set(arm.figures[MEAN]) for arm in arms.values()] == [{"loss", "rouge_l"}] * 3
    assert "no formal guarantee" in arms["weight-noise"].guarantees["north"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arm", "poold"], "Did you mean 'pooled'?"),
        (["--epsilon", "0.0001"], "The arm 'epsilon-0.0001'"),
        (["--epsilon", "nan"], "compare.epsilons"),
        (["--strategy", "other"], "compare.strategies"),
        (["--metric", "rouge_l"], "has no rouge_l"),
        (["--set", 'compare.set.own=["lora.rnk=2"]'], "The arm 'own' is no valid job"),
        (["--set", "sites.north.train=", "--set", "sites.south.train="], "every site's files"),
        (["--out", "."], "neither empty nor a comparison"),
    ],
)
def test_bad_input_stops_before_any_arm_is_trained(tmp_path, model_of, command, arguments, message):
    code, _, err = command("compare", jobs.write_job(tmp_path, model_of("bert")), *arguments)
    assert (code, message in err, list(tmp_path.rglob("arms"))) == (2, True, [])


def test_runs_that_scatter_widen_the_interval_as_students_t_says():
    rows = np.repeat([[0.6], [0.7], [0.8]], 20001, axis=1)
    margin = 4.303 * 0.1 / 3**0.5
    assert interval(over_runs(rows, "job")) == pytest.approx((0.7 - margin, 0.7 + margin), abs=0.02)
