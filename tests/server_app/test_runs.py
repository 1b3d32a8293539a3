"""Whole runs, through the Python API."""

import csv
import ctypes
import json

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import silotune
from silotune.client_app import training_round
from silotune.privacy.ledger import Ledger
from silotune.server_app.checkpoint import Checkpoint
from tests import jobs

PLAIN = {"mechanism": "none"}


def adapter(result):
    return load_file(result.adapter / "adapter_model.safetensors")


def same(first, second):
    return first.keys() == second.keys() and all(np.allclose(first[k], second[k], atol=1e-6) for k in first)


def charged(folder, site):
    return sum(event.steps for event in Ledger(folder / "sites" / site / "ledger.sqlite").events("simulated"))


class StopAfter(silotune.Watcher):
    """Ctrl-C during a site's step."""

    def __init__(self, steps):
        self.left = steps

    def stepped(self, site):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def test_a_private_run_learns_and_states_its_guarantee(tmp_path, model_of):
    job = jobs.write_job(
        tmp_path, model_of("bert"), patients=600, rounds=6, site={"south": {"epsilon": 3.0, "size": 550}}
    )
    result = silotune.run(job, out=tmp_path / "run")
    summary = json.loads((result.folder / "summary.json").read_text())
    assert (summary["format"], summary["status"]) == (1, "completed")
    for name, budget in (("north", 4.0), ("south", 3.0)):
        site = summary["sites"][name]
        assert site["metrics"]["macro_f1"] > 0.7 > site["metrics"]["majority_macro_f1"]
        privacy = site["privacy"]
        assert [privacy[key] for key in ("unit", "budget", "epsilon", "delta")] == ["patient", budget, budget, 1e-5]
        assert [event["steps"] for event in privacy["events"]] == [12] == [charged(result.folder, name)]
        assert f"epsilon {budget:g}, delta 1e-05, for each patient" in (result.adapter / "README.md").read_text()
    assert [(site["size"], site["size_declared"]) for site in summary["sites"].values()] == [(600, False), (550, True)]
    assert all(value.any() for name, value in adapter(result).items() if "lora_B" in name)
    planned = silotune.plan(job).sites["south"]
    event = summary["sites"]["south"]["privacy"]["events"][0]
    assert (planned.sample_rate, planned.noise_multiplier, planned.steps) == tuple(event.values())


def test_no_record_text_is_written_to_the_run_folder(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"))
    jobs.write_notes(tmp_path / "north.csv", extra=[["ZEBRA-1", "ZEBRA-2", "urgent", 0, 0]])
    folder = silotune.run(job, out=tmp_path / "run").folder
    assert not [path for path in folder.rglob("*") if path.is_file() and b"ZEBRA" in path.read_bytes()]


@pytest.mark.parametrize("mechanism", ["weight-noise", "none"])
def test_without_a_proof_no_epsilon_is_printed(tmp_path, model_of, mechanism):
    job = jobs.write_job(tmp_path, model_of("bert"), privacy={"mechanism": mechanism}, rounds=1)
    result = silotune.run(job, out=tmp_path / "run")
    words = "no formal guarantee" if mechanism == "weight-noise" else "no privacy"
    privacy, planned = result.summary.sites["north"].privacy, silotune.plan(job).sites["north"]
    assert (privacy.epsilon, privacy.budget, privacy.events, planned.epsilon) == (None, None, [], None)
    card = (result.adapter / "README.md").read_text()
    assert all(words in text and "epsilon" not in text for text in (privacy.statement, planned.guarantee, card))


@pytest.mark.parametrize("server", [{}, {"optimizer": "adam"}])
def test_an_interrupted_run_resumes_to_the_same_adapter(tmp_path, model_of, server):
    job = jobs.write_job(tmp_path, model_of("bert"), privacy=PLAIN, server=server, validation="public.csv")
    whole = silotune.run(job, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        silotune.run(job, out=tmp_path / "run", watcher=StopAfter(7))
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("interrupted", 1)
    assert same(adapter(silotune.run(job, out=tmp_path / "run", resume=True)), adapter(whole))


def test_resuming_refunds_nothing_and_does_not_charge_twice_for_a_stored_reply(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"))
    with pytest.raises(KeyboardInterrupt):
        silotune.run(job, out=tmp_path / "run", watcher=StopAfter(7))
    assert [charged(tmp_path / "run", site) for site in ("north", "south")] == [4, 4]
    north, south = silotune.run(job, out=tmp_path / "run", resume=True).summary.sites.values()
    assert (north.steps, south.steps, south.retired_in_round) == (6, 4, 2)
    assert [charged(tmp_path / "run", site) for site in ("north", "south")] == [6, 6]


def test_resuming_needs_the_same_job_and_data_but_not_the_same_hardware(tmp_path, model_of):
    job, out = jobs.write_job(tmp_path, model_of("bert")), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        silotune.run(job, out=out, watcher=StopAfter(5))
    with pytest.raises(silotune.InputError, match="another `privacy`"):
        silotune.run(job, out=out, resume=True, overrides=["privacy.epsilon=8"])
    jobs.write_notes(tmp_path / "north.csv", seed=1)
    with pytest.raises(silotune.InputError, match=r"north\.csv has changed"):
        silotune.run(job, out=out, resume=True)
    jobs.write_notes(tmp_path / "north.csv")
    done = silotune.run(out / "job.toml", out=out, resume=True, overrides=["compute.micro_batch_tokens=64"])
    assert done.summary.status == "completed"
    assert silotune.run(job, out=out, resume=True).summary == done.summary


def test_a_run_folder_takes_one_process_at_a_time(tmp_path, model_of):
    job, out, seen = jobs.write_job(tmp_path, model_of("bert"), rounds=1), tmp_path / "run", []

    class Second(silotune.Watcher):
        def started(self, spec, history):
            with pytest.raises(silotune.InputError, match="Another process") as error:
                silotune.run(job, out=out, resume=True)
            seen.append(error)

    silotune.run(job, out=out, watcher=Second())
    assert len(seen) == 1


def test_a_crash_at_the_sites_leaves_a_failed_run_that_can_be_resumed(tmp_path, model_of, monkeypatch):
    job = jobs.write_job(tmp_path, model_of("bert"))
    with monkeypatch.context() as patch:
        patch.setattr(training_round, "train", None)
        with pytest.raises(silotune.RunError, match="0 usable updates"):
            silotune.run(job, out=tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"
    assert silotune.run(job, out=tmp_path / "run", resume=True).summary.sites["north"].steps == 4


def test_the_best_round_is_kept_and_patience_ends_the_run(tmp_path, model_of):
    # With its labels swapped, the validation file scores worse the more is learned.
    swapped = {"triage": {"routine": "urgent", "urgent": "routine"}}
    validation = {"file": "public.csv", "metric": "loss", "patience": 2, "map": swapped}
    training = {"batch_size": 40, "head_learning_rate": 0.05}
    job = jobs.write_job(tmp_path, model_of("bert"), privacy=PLAIN, rounds=9, validation=validation, training=training)
    result = silotune.run(job, out=tmp_path / "run", overrides=["server.evaluate_every=0", "calibration.enabled=false"])
    assert (result.summary.best_round, result.summary.rounds) == (1, 3)
    checkpoint = Checkpoint.load(result.folder / "checkpoints/latest.safetensors")
    head = adapter(result)["base_model.model.classifier.weight"]
    assert np.array_equal(head, checkpoint.best["classifier.weight"])
    assert not np.allclose(head, checkpoint.weights["classifier.weight"])
    rows = list(csv.DictReader((tmp_path / "north-test.csv").open()))
    predicted = silotune.predict(result.folder, file=tmp_path / "north-test.csv")
    loss = -np.log([each.probabilities[row["triage"]] for each, row in zip(predicted, rows, strict=True)]).mean()
    assert result.summary.sites["north"].metrics.loss == pytest.approx(loss, abs=0.002)


def test_starting_from_an_earlier_adapter(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"))
    first = silotune.run(job, out=tmp_path / "first")
    still = ["start_from=first", "training.learning_rate=1e-12", "training.head_learning_rate=1e-12"]
    second = silotune.run(job, out=tmp_path / "second", overrides=[*still, "lora.alpha=1"])
    before, after = (silotune.predict(run.folder, ["severe cough"])[0].probabilities for run in (first, second))
    assert after == pytest.approx(before, abs=1e-4)
    assert any("earlier adapter" in caveat for caveat in second.summary.caveats)
    with pytest.raises(silotune.InputError, match="has shape"):
        silotune.run(job, out=tmp_path / "third", overrides=[*still, "lora.rank=3"])


def test_multi_label_sites_supervise_their_own_labels(tmp_path, model_of):
    job = jobs.write_job(
        tmp_path,
        model_of("bert"),
        patients=300,
        task="multi-label",
        labels=["acute", "fever"],
        privacy=PLAIN,
        rounds=8,
        site={"north": {"labels": {"acute": "urgent"}}, "south": {"labels": ["fever"]}},
    )
    result = silotune.run(job, out=tmp_path / "run")
    north, south = (site.metrics.labels for site in result.summary.sites.values())
    assert (list(north), list(south)) == (["acute"], ["fever"])
    assert min(north["acute"].macro_f1, south["fever"].macro_f1) > 0.8
    with pytest.raises(silotune.InputError, match="No site supervises the label 'rash'"):
        silotune.plan(job, overrides=['labels=["acute","fever","rash"]'])


def test_generation_learns_its_answers_and_stops(tmp_path, model_of):
    data = {"text": None, "label": None, "prompt": "{note}", "response": "call doctor"}
    training = {"learning_rate": 0.02, "local_steps": 12}
    tables = {"data": data, "training": training, "lora": {"rank": 8}, "privacy": PLAIN}
    job = jobs.write_job(tmp_path, model_of("qwen2"), task="generation", labels=None, **tables)
    for path in tmp_path.glob("*.csv"):
        lines = path.read_text().splitlines()
        path.write_text("\n".join([f"{lines[0]},advice", *(f"{line},call doctor" for line in lines[1:])]))
    result = silotune.run(job, out=tmp_path / "run", overrides=["data.response={advice}"])
    north = result.summary.sites["north"]
    assert north.metrics.loss < north.initial_metrics.loss - 1
    texts = ["mild", "severe chest the patient today has blood", "rest and note"]
    answers = silotune.predict(result.folder, texts, max_new_tokens=8)
    assert [(answer.text, answer.stopped) for answer in answers] == [("call doctor", True)] * 3
    assert not silotune.predict(result.folder, texts[:1], max_new_tokens=1)[0].stopped


@pytest.mark.parametrize("method", ["even", "dirichlet", "column"])
def test_sites_from_one_file(tmp_path, model_of, method):
    split = {"train": "all.csv", "method": method, "sites": 2} | ({"column": "ward"} if method == "column" else {})
    job = jobs.write_job(tmp_path, model_of("bert"), sites=(), split=split, holdout=0.25, rounds=1)
    jobs.write_notes(tmp_path / "all.csv", 80)
    lines = (tmp_path / "all.csv").read_text().splitlines()
    wards = [f"{line},{'ab'[len(line.split(',')[0]) % 2]}" for line in lines[1:]]
    (tmp_path / "all.csv").write_text("\n".join([f"{lines[0]},ward", *wards]))
    result = silotune.run(job, out=tmp_path / "run")
    parts = [
        json.loads(path.read_text())[part]
        for path in result.folder.glob("sites/*/rows.json")
        for part in ("train", "test")
    ]
    assert sorted(row for part in parts for row in part) == list(range(120))
    assert sum(len({wards[row].split(",")[0] for row in part}) for part in parts) == 80
    assert len(result.summary.sites) == 2


def test_records_at_two_sites_get_the_sum_of_the_budgets(tmp_path, model_of):
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=1, site={"north": {"epsilon": 0.5}})
    for name in ("north", "south"):
        notes = [[f"{name}{n}", f"{'shared' if n < 7 else name} {n}", "urgent", 0, 0] for n in range(20)]
        jobs.write_notes(tmp_path / f"{name}.csv", 0, extra=notes)
    (shared,) = silotune.run(job, out=tmp_path / "run").summary.shared_records
    assert (shared.sites, shared.count, shared.epsilon, shared.delta) == (["north", "south"], 7, 4.5, 2e-5)


def test_memory_is_flat_from_round_2_to_round_20(tmp_path, model_of):
    sizes = []

    class Meter(silotune.Watcher):
        def finished_round(self, result):
            # glibc keeps freed pages, so one large batch would look like growth, and a leak could hide in them.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            sizes.append(psutil.Process().memory_info().rss)

    # A round's messages and gradients come to tens of megabytes at this rank, so keeping them would show.
    job = jobs.write_job(tmp_path, model_of("bert"), rounds=20, lora={"rank": 512}, training={"local_steps": 1})
    # In bf16, oneDNN keeps a kernel for each new shape until its cache is full, which takes longer than this run.
    silotune.run(job, out=tmp_path / "run", overrides=["compute.precision=fp32"], watcher=Meter())
    assert min(sizes[-5:]) - max(sizes[1:6]) < 25e6


def test_an_adapter_carries_no_map_of_identifiers(tmp_path, model_of):
    maps = {"patient": {"north-1": "ZEBRA-1"}, "note": {"n/a": "none"}}
    result = silotune.run(jobs.write_job(tmp_path, model_of("bert"), rounds=1, data={"map": maps}), out=tmp_path / "r")
    assert json.loads((result.adapter / "silotune.json").read_text())["columns"]["map"] == {"note": {"n/a": "none"}}
    assert not [path for path in result.adapter.iterdir() if b"ZEBRA" in path.read_bytes()]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("classification", {"text": "mild", "label": "routine"}),
        ("multi-label", {"text": "mild", "routine": 1, "urgent": 0}),
        ("generation", {"text": "mild cough"}),
        ("generation", {"prompt": "mild", "response": "rest"}),
        ("generation", {"messages": [{"role": "user", "content": "mild"}, {"role": "assistant", "content": "rest"}]}),
    ],
)
def test_a_simulated_site_needs_no_mapping_for_the_usual_column_names(tmp_path, model_of, task, row):
    labels = {"labels": None} if task == "generation" else {}
    site = {"north": {"train": "rows.jsonl"}}
    job = jobs.write_job(tmp_path, model_of("qwen2"), sites=(), site=site, task=task, data=None, rounds=1, **labels)
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 10)
    assert silotune.run(job, out=tmp_path / "run").summary.sites["north"].steps == 2


def test_an_alpaca_file_needs_no_column_keys(tmp_path, model_of):
    data = {"text": None, "label": None, "unit": None}
    job = jobs.write_job(tmp_path, model_of("qwen2"), sites=(), task="generation", labels=None, data=data, rounds=1)
    rows = [{"instruction": "mild note", "input": "rest " * at, "output": "call doctor"} for at in range(12)]
    (tmp_path / "alpaca.json").write_text(json.dumps(rows))
    result = silotune.run(job, out=tmp_path / "run", overrides=["sites.north={train='alpaca.json', epsilon=3.0}"])
    assert result.summary.sites["north"].steps > 0
