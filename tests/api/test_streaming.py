"""`compute.stream` in a simulation, at a real site, and when an adapter is used."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

import silotune
from silotune.client_app.dataset import keeping_data
from silotune.deploy import checkup
from silotune.errors import InputError, SilotuneError
from silotune.io.files import load_toml
from silotune.privacy.ledger import Ledger
from silotune.schema.site import Site
from silotune.training.backbone import load_backbone
from silotune.training.stored import StoredTensors
from tests import jobs

STREAM = {"stream": True, "precision": "fp32"}
PLAIN = {"privacy": {"mechanism": "none", "epsilon": None}, "compute": {"precision": "fp32"}}
LOWEST = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def reads(monkeypatch):
    load_backbone.cache_clear()
    counts, read = Counter(), StoredTensors.read
    monkeypatch.setattr(StoredTensors, "read", lambda self, name: counts.update([name]) or read(self, name))
    return counts


def adapter(result):
    return safetensors.torch.load_file(result.adapter / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("write", "tables"),
    [
        (jobs.write_job, {"lora": {"layers": 1}}),
        (jobs.write_job, {"training": {"mode": "head"}}),
        (jobs.write_generation_job, {"lora": {"layers": 1}}),
    ],
)
def test_a_streamed_run_gives_the_resident_runs_adapter(model_of, tmp_path, write, tables):
    job = write(tmp_path, model_of("llama"), **PLAIN, **tables)
    resident = silotune.run(job, out=tmp_path / "resident")
    streamed = silotune.run(job, out=tmp_path / "streamed", overrides=["compute.stream=true"])
    torch.testing.assert_close(adapter(streamed), adapter(resident), atol=2e-4, rtol=1e-3)
    if sys.platform == "linux":
        held = [link.readlink() for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
        assert not any(path.is_relative_to(streamed.folder) for path in held)


def test_predict_and_evaluate_stream_as_the_run_did(model_of, tmp_path, reads, command):
    job = jobs.write_job(tmp_path, model_of("llama"), lora={"layers": 1}, compute=STREAM)
    run = silotune.run(job, out=tmp_path / "run").folder

    def predicted(*flags):
        load_backbone.cache_clear()
        reads.clear()
        code, output, _ = command("predict", run, "--text", "severe chest pain", *flags)
        return code, json.loads(output)["probabilities"], LOWEST in reads

    code, probabilities, streams = predicted("--no-stream")
    assert (code, streams) == (0, False)
    assert predicted() == predicted("--stream") == (0, pytest.approx(probabilities, abs=1e-4), True)
    reads.clear()
    streamed = silotune.evaluate(run).sites["north"].metrics
    assert LOWEST in reads
    resident = silotune.evaluate(run, overrides=["compute.stream=false"]).sites["north"].metrics
    assert streamed.loss == pytest.approx(resident.loss, abs=1e-4)


def test_plan_says_what_cannot_be_streamed(model_of, tmp_path):
    with pytest.raises(InputError, match=r"Set `lora\.layers`"):
        silotune.plan(jobs.write_job(tmp_path, model_of("llama"), compute=STREAM))


def at_a_real_site(folder, model, site=None, **job):
    file = jobs.write_hospital(folder / "north", "north", model, compute=STREAM, **site or {})
    with jobs.federation([file]) as grid:
        grid.run_job(jobs.write_remote_job(folder, model, ["north"], **job), folder / "run")


@pytest.mark.parametrize("tables", [{}, {"stages": {"adapter_share": 0.25}, "training": None, "rounds": 5}])
def test_a_real_site_trains_and_scores_without_reading_the_model_for_each_step(model_of, tmp_path, reads, tables):
    job = {"lora": {"layers": 1}, "rounds": 4} | tables
    with keeping_data():
        at_a_real_site(tmp_path, model_of("llama"), {"policy": {"evaluation": "noisy"}}, **job)
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "completed"
    # Besides loading, it is read once before each charge, to see that it still can be.
    assert 0 < reads[LOWEST] <= 15


def charges(folder):
    return Ledger(folder / "north/ledger.sqlite").populations()


def test_a_real_site_refuses_adapters_on_every_layer_before_any_charge(model_of, tmp_path):
    with pytest.raises(SilotuneError, match=r"Set `lora\.layers`"):
        at_a_real_site(tmp_path, model_of("llama"))
    assert not charges(tmp_path)


def test_the_refusal_for_want_of_room_is_the_same_whatever_the_rows(model_of, tmp_path, monkeypatch):
    usage, said = shutil.disk_usage(tmp_path)._replace(free=2**28 + 2**20), []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for count in (0, 500):
        extra = [[f"extra-{at}", "severe pain " * 40, "urgent", 1, 0] for at in range(count)]
        with pytest.raises(SilotuneError, match="GB of this site's disk") as raised:
            at_a_real_site(tmp_path / str(count), model_of("llama"), {"extra_rows": extra}, lora={"layers": 1})
        said.append(str(raised.value))
        assert not charges(tmp_path / str(count))
    assert said[0] == said[1]
    assert str(tmp_path) not in said[0]


def test_site_check_streams_the_model(model_of, tmp_path, reads):
    file = jobs.write_hospital(tmp_path, "north", model_of("llama"), compute=STREAM)
    found = next(each for each in checkup.checkup(load_toml(file, Site), file) if each.topic.startswith("model"))
    assert found.level == "ok"
    assert reads[LOWEST] > 1
