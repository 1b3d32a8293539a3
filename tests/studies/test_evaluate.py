import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import silotune
from silotune.eval import evaluator as evaluator
from silotune.training import hub
from tests import jobs
from tests.eval.scorer_models import save_detoxify


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("evaluate")
    return silotune.run(jobs.write_job(folder, model_of("bert"), tensorboard=True), out=folder / "run")


def test_evaluating_a_run_gives_its_sites_own_scores(finished, command):
    code, out, _ = command("evaluate", finished.folder, "--group", "fever")
    assert (code, "Fairness across groups" in out, "group 1" in out) == (0, True, True)
    saved = json.loads((finished.folder / "evaluation.json").read_text())
    for name, site in saved["sites"].items():
        own = finished.summary.sites[name].metrics
        assert (site["rows"], site["units"], list(site["metrics"]["groups"])) == (45, 30, ["0", "1"])
        assert site["metrics"]["auroc"] == pytest.approx(own.auroc)
        assert site["metrics"]["intervals"]["macro_f1"] == pytest.approx(own.intervals["macro_f1"])
    assert saved["fairness"]["macro_f1"]["worst"] == pytest.approx(finished.summary.fairness["macro_f1"].worst)
    assert "Latest evaluation" in finished.report.read_text()


def test_a_bare_adapter_is_scored_on_a_file_or_a_job(finished, command, tmp_path):
    adapter, files = shutil.copytree(finished.adapter, tmp_path / "adapter"), finished.folder.parent
    expected = finished.summary.sites["south"].metrics.loss
    on_file = command("evaluate", adapter, files / "south-test.csv", "--set", "data.label=triage", "--json")[1]
    assert json.loads(on_file)["sites"]["file"]["metrics"]["loss"] == pytest.approx(expected)
    assert silotune.evaluate(adapter, job=files / "job.toml").sites["south"].metrics.loss == pytest.approx(expected)
    assert silotune.evaluate(finished.folder, files / "south-test.csv").sites["file"].units == 30
    code, _, err = command("evaluate", adapter)
    assert (code, "--job" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "bertscore"], "generates no answers"),
        (["--group", "ward"], "has no column 'ward'"),
        (["--set", 'labels=["urgent", "routine"]'], "Give the job the same"),
        (["--set", "sites.north.test=", "--set", "sites.south.test="], "no held-out rows"),
        (["--group", "note", "--set", "data.text={fever}", "--set", "sites.north.test=../north.csv"], "limit of 50"),
        (["--group", "Note"], "holds its texts or units"),
        (["--group", "patient"], "holds its texts or units"),
    ],
)
def test_bad_input(finished, command, arguments, message):
    code, _, err = command("evaluate", finished.folder, *arguments)
    assert (code, message in err, len(err.splitlines())) == (2, True, 1)


def test_only_scores_on_the_runs_own_held_out_rows_are_saved(tmp_path, model_of, caplog):
    run = silotune.run(jobs.write_job(tmp_path, model_of("bert"), rounds=1, holdout=0.3), out=tmp_path / "run").folder
    silotune.evaluate(run, overrides=["data_seed=1"])
    assert ((run / "evaluation.json").exists(), "not saved" in caplog.text) == (False, True)
    jobs.write_notes(tmp_path / "north.csv", 41)
    with pytest.raises(silotune.InputError, match=r"north\.csv has changed"):
        silotune.evaluate(run)


def test_a_file_is_scored_on_every_label_that_it_has_and_on_all_its_rows(tmp_path, model_of):
    site = {"north": {"labels": ["urgent"], "filter": {"fever": [1]}}, "south": {"labels": ["fever"]}}
    job = jobs.write_job(
        tmp_path, model_of("bert"), task="multi-label", labels=["urgent", "fever"], site=site, rounds=1
    )
    run = silotune.run(job, out=tmp_path / "run").folder
    found = silotune.evaluate(run, tmp_path / "south-test.csv").sites["file"]
    assert (found.rows, list(found.metrics.labels)) == (45, ["urgent", "fever"])
    (tmp_path / "one.csv").write_text("patient,note,fever\np,severe chest,1\n")
    assert list(silotune.evaluate(run, tmp_path / "one.csv").sites["file"].metrics.labels) == ["fever"]


def test_tensorboard_has_every_round(finished):
    log = EventAccumulator(str(finished.folder / "tensorboard")).Reload()
    assert [event.step for event in log.Scalars("budget_used/north")] == [1, 2, 3]
    assert log.Scalars("macro_f1/south")[-1].value == pytest.approx(finished.summary.sites["south"].metrics.macro_f1)


def test_every_metric_of_generated_answers_in_a_run_and_afterwards(tmp_path, model_of, monkeypatch):
    scoring = {
        "metrics": ["rouge_l", "bertscore", "label_accuracy", "toxicity"],
        "bertscore_model": "encoder",
        "bertscore_layer": 2,
    }
    paths = {"encoder": model_of("roberta"), "detoxify": save_detoxify(tmp_path / "small.ckpt", model_of("bert"))}
    job = jobs.write_generation_job(
        tmp_path,
        model_of("qwen2"),
        evaluation=scoring,
        scorer_paths=paths,
        privacy={"mechanism": "none"},
        training={"learning_rate": 0.02, "local_steps": 25, "batch_size": 16},
        lora={"rank": 8},
        validation={"file": "public.csv", "metric": "label_accuracy"},
    )
    loads, load = [], hub.load_whole
    monkeypatch.setattr(hub, "load_whole", lambda *given, **options: loads.append(given[1]) or load(*given, **options))
    result = silotune.run(job, out=tmp_path / "run")
    north = result.summary.sites["north"]
    assert (
        len(north.metrics.measured()) == len(north.metrics.intervals) == len(result.summary.validation.measured()) == 6
    )
    for metric in ("rouge_l", "bertscore", "label_accuracy"):
        assert getattr(north.metrics, metric) > getattr(north.initial_metrics, metric) + 0.05
    assert len(loads) == len(set(loads)) > 0
    again = silotune.evaluate(result.folder, overrides=["evaluation.safe_below=0.001"]).sites["north"]
    assert (again.answers, again.metrics.safe_rate) == (20, 0)
    assert again.metrics.bertscore == pytest.approx(north.metrics.bertscore)


def test_the_same_weights_answer_each_prompt_once(tmp_path, model_of, monkeypatch):
    job = jobs.write_generation_job(tmp_path, model_of("qwen2"), rounds=1, evaluation={"each_round": ["rouge_l"]})
    batches, generate = [], evaluator.generate
    monkeypatch.setattr(evaluator, "generate", lambda *given: batches.append(len(given[2])) or generate(*given))
    silotune.run(job, out=tmp_path / "run", overrides=["validation=public.csv"])
    # Two sites before and after, the validation file after the round, and the same again for the summary.
    assert batches == [20] * 5 + [0]


def test_plain_text_is_continued_from_its_middle(tmp_path, model_of, monkeypatch):
    job = jobs.write_job(tmp_path, model_of("gpt2"), task="generation", labels=None, data={"label": None}, rounds=1)
    result = silotune.run(job, out=tmp_path / "run")
    (tmp_path / "one.csv").write_text("patient,note\np,one two six ten one ten\n")
    monkeypatch.setattr(evaluator, "generate", lambda *given: [("ten one ten", True)])
    assert silotune.evaluate(result.folder, tmp_path / "one.csv").sites["file"].metrics.rouge_l == 1


@pytest.mark.parametrize("where", [{}, {"validation": "public.csv", "site": {"north": {"release": "none"}}}])
def test_a_scorer_that_cannot_load_stops_a_run_before_it_exists(tmp_path, model_of, command, where):
    scoring = {"evaluation": {"metrics": ["safe_rate"]}, "scorer_paths": {"detoxify": "absent.ckpt"}}
    job = jobs.write_generation_job(tmp_path, model_of("qwen2"), sites=["north"], **scoring, **where)
    code, _, err = command("run", job, "--out", tmp_path / "run")
    assert (code, "Cannot load Detoxify" in err, (tmp_path / "run").exists()) == (2, True, False)
