"""A run folder that is damaged, half made or on a full disk."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import silotune
from silotune.errors import FullDiskError
from silotune.privacy.ledger import Ledger
from silotune.server_app import folder as run_folder
from silotune.server_app.checkpoint import Checkpoint
from tests import jobs
from tests.server_app.test_runs import PLAIN, StopAfter, charged

WEIGHTS = "adapter/adapter_model.safetensors"
LATEST, PREVIOUS = "checkpoints/latest.safetensors", "checkpoints/previous.safetensors"


class Stored:
    """A run with no privacy, which has one right result: as it was in round 3 of 3, and when it had finished."""

    def __init__(self, root, model):
        self.job = jobs.write_job(root, model, patients=12, privacy=PLAIN, validation="public.csv")
        self.begun, self.finished = root / "begun", root / "finished"
        silotune.run(self.job, out=self.finished)
        # North has answered round 3, and south is in the middle of it.
        with pytest.raises(KeyboardInterrupt):
            silotune.run(self.job, out=self.begun, watcher=StopAfter(11))

    def resume(self, run):
        return silotune.run(self.job, out=run, resume=True)

    def is_right(self, run):
        return (run / WEIGHTS).read_bytes() == (self.finished / WEIGHTS).read_bytes()


@pytest.fixture(scope="module")
def stored(tmp_path_factory, model_of):
    return Stored(tmp_path_factory.mktemp("stored"), model_of("bert"))


@pytest.fixture
def begun(stored, tmp_path):
    return shutil.copytree(stored.begun, tmp_path / "run")


@pytest.fixture
def finished(stored, tmp_path):
    return shutil.copytree(stored.finished, tmp_path / "run")


def zero_the_end(file):
    file.write_bytes(file.read_bytes()[:-8192] + bytes(8192))


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def no_room(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_no_round_is_trained_twice(stored, begun, caplog):
    zero_the_end(begun / LATEST)
    steps = StopAfter(100)
    silotune.run(stored.job, out=begun, resume=True, watcher=steps)
    assert (stored.is_right(begun), steps.left) == (True, 98)
    assert "latest.safetensors is damaged, so the run goes on from round 2" in caplog.text


@pytest.mark.parametrize("spoil", [zero_the_end, os.unlink])
def test_with_both_checkpoints_lost_nothing_more_is_spent(stored, begun, spoil):
    for name in (LATEST, PREVIOUS):
        spoil(begun / name)
    before = contents(begun)
    with pytest.raises(silotune.InputError, match=r"latest\.safetensors is (damaged|missing)\. Restore it"):
        stored.resume(begun)
    assert contents(begun) == before


def test_a_run_with_no_checksums_resumes(stored, begun):
    with safetensors.safe_open(begun / LATEST, "numpy") as file:
        content = safetensors.numpy.save(file.get_tensors(), {"progress": file.metadata()["progress"]})
    (begun / LATEST).write_bytes(content)
    for name in (PREVIOUS, "SHA256SUMS"):
        (begun / name).unlink()
    assert stored.is_right(stored.resume(begun).folder)


def test_a_finished_run_writes_what_it_has_lost_again(stored, finished):
    shutil.rmtree(finished / "adapter")
    for name in ("report.html", "metrics.jsonl"):
        (finished / name).unlink()
    stored.resume(finished)
    now, before = contents(finished), contents(stored.finished)
    assert [name for name in before if now[name] != before[name]] == []


def test_a_changed_adapter_is_set_aside_and_a_changed_summary_is_not_believed(stored, finished):
    (finished / "adapter/README.md").write_text("My own card.")
    edit(finished / "summary.json", '"size": 12', '"size": 13')
    assert silotune.predict(finished, ["mild"]) == silotune.predict(stored.finished, ["mild"])
    with pytest.raises(silotune.InputError, match=r"summary\.json does not match its checksum.*--resume"):
        silotune.evaluate(finished)
    assert (stored.resume(finished).summary.sites["north"].size, stored.is_right(finished)) == (12, True)
    assert (finished / "adapter-damaged-1/README.md").read_text() == "My own card."


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json", "tokenizer.json"])
def test_a_truncated_adapter_is_not_exported(stored, tmp_path, command, name, checksums):
    adapter = shutil.copytree(stored.finished / "adapter", tmp_path / "adapter")
    os.truncate(adapter / name, (adapter / name).stat().st_size // 2)
    if not checksums:
        (adapter / "SHA256SUMS").unlink()
    code, _, errors = command("export", adapter, "--out", "copy")
    assert (code, str(adapter / name) in errors, "Copy the adapter again" in errors) == (2, True, True)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_no_command_takes_an_adapter_with_one_bit_flipped(stored, finished, tmp_path, command):
    content = bytearray((finished / WEIGHTS).read_bytes())
    content[-4] ^= 1
    (finished / WEIGHTS).write_bytes(content)
    public = stored.job.with_name("public.csv")
    for arguments in (
        ["predict", finished, public],
        ["evaluate", finished],
        ["audit", finished],
        ["export", finished, "--merged", "--out", "out"],
        ["calibrate", finished, public, "--out", "out"],
        ["plan", stored.job, "--set", f"start_from={finished}"],
    ):
        code, _, errors = command(*arguments)
        assert (code, "adapter_model.safetensors does not match its checksum" in errors) == (2, True)


def test_a_recalibrated_adapter_has_its_own_checksums(stored, tmp_path):
    silotune.calibrate(stored.finished, stored.job.with_name("north-test.csv"), tmp_path / "own")
    assert len(silotune.predict(silotune.export(tmp_path / "own", tmp_path / "copy"), ["mild"])) == 1


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_died_before_its_manifest_begins_again(stored, tmp_path, monkeypatch, resume):
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "json_bytes", no_room)
        with pytest.raises(FullDiskError):
            silotune.run(stored.job, out=tmp_path)
    assert ((tmp_path / "sites/south/ledger.sqlite").exists(), (tmp_path / "run.json").exists()) == (True, False)
    (tmp_path / "sites/south/notes.csv").write_text("mine")
    with pytest.raises(silotune.InputError, match=r"not an empty folder|no run to resume"):
        silotune.run(stored.job, out=tmp_path, resume=resume)
    (tmp_path / "sites/south/notes.csv").unlink()
    assert stored.is_right(silotune.run(stored.job, out=tmp_path, resume=resume).folder)


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_has_lost_its_manifest_is_not_begun_again(stored, begun, resume):
    (begun / "run.json").unlink()
    before = contents(begun)
    with pytest.raises(silotune.InputError, match=r"run\.json is missing"):
        silotune.run(stored.job, out=begun, resume=resume)
    assert contents(begun) == before


def test_another_run_id_does_not_open_a_new_budget(stored, begun):
    edit(begun / "run.json", json.loads((begun / "run.json").read_text())["run"], "f" * 32)
    with pytest.raises(silotune.InputError, match=r"run\.json does not match its checksum"):
        stored.resume(begun)


def test_changed_row_numbers_are_written_again(stored, begun):
    edit(begun / "sites/south/rows.json", "[0,1,", "[0,0,")
    assert stored.is_right(stored.resume(begun).folder)


@pytest.mark.parametrize("name", ["ledger.sqlite", "ledger.outbound.jsonl", "rows.json", "site.toml"])
def test_a_sites_damaged_file_is_one_message_even_without_checksums(stored, begun, command, name):
    file = begun / "sites/south" / name
    os.truncate(file, 31)
    (begun / "SHA256SUMS").unlink()
    code, _, errors = command("run", stored.job, "--out", begun, "--resume")
    assert (code, errors.count("\n"), str(file) in errors, "site restore" in errors) == (2, 1, True, False)


def test_a_round_whose_reply_found_no_room_is_trained_again(stored, begun, monkeypatch):
    def full(ledger, *_):
        raise FullDiskError(ledger.path)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "store_reply", full)
        with pytest.raises(FullDiskError, match=r"south/ledger\.sqlite: No space left"):
            stored.resume(begun)
    assert stored.is_right(stored.resume(begun).folder)


def test_no_round_is_charged_without_room_for_its_result(tmp_path, model_of, monkeypatch):
    job = jobs.write_job(tmp_path, model_of("bert"), patients=12)
    monkeypatch.setattr(os, "posix_fallocate", no_room)
    with pytest.raises(FullDiskError, match="Free some space"):
        silotune.run(job, out=tmp_path / "run")
    assert [charged(tmp_path / "run", site) for site in ("north", "south")] == [0, 0]


def test_a_site_that_runs_out_of_memory_stops_a_simulation(stored, begun, command, monkeypatch):
    monkeypatch.setattr("silotune.client_app.training_round.train", lambda *_: bytes(2**60))
    code, _, errors = command("run", stored.job, "--out", begun, "--resume")
    assert (code, errors.count("\n"), "not enough memory" in errors) == (1, 1, True)


def test_predictions_that_find_no_room_leave_no_file(stored, tmp_path, command, monkeypatch):
    arguments = ["predict", stored.finished, "--text", "mild", "--out", "out.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room)
        code, _, errors = command(*arguments)
    assert (code, "out.csv: No space left on device" in errors, list(tmp_path.iterdir())) == (1, True, [])
    assert command(*arguments)[0] == 0


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_divergence_names_the_learning_rate(stored, tmp_path, command, optimizer):
    rates = ["training.learning_rate=1000", "training.head_learning_rate=1000", "training.local_steps=6"]
    overrides = [part for each in (*rates, f"training.optimizer={optimizer}") for part in ("--set", each)]
    code, _, errors = command("run", stored.job, *overrides)
    assert (code, errors.count("\n"), "lower `training.learning_rate`" in errors) == (1, 1, True)


def test_a_damaged_run_is_not_fetched(stored, tmp_path):
    federation = silotune.Federation.create(tmp_path / "federation", "127.0.0.1:8443")
    run = shutil.copytree(stored.finished, federation.run_folder("job"))
    assert stored.is_right(federation.fetch("job", tmp_path / "sound"))
    zero_the_end(run / WEIGHTS)
    with pytest.raises(silotune.InputError, match="does not match its checksum"):
        federation.fetch("job", tmp_path / "results")
    assert not (tmp_path / "results").exists()


def test_a_run_that_began_with_adapters_on_a_vision_tower_resumes(tmp_path, model_of):
    class Stop(silotune.Watcher):
        def finished_round(self, result):
            raise KeyboardInterrupt

    job = jobs.write_job(tmp_path, model_of("gemma3"), ["north"], 4, rounds=2, server={"optimizer": "adam"})
    with pytest.raises(KeyboardInterrupt):
        silotune.run(job, out=tmp_path / "run", watcher=Stop())
    earlier = Checkpoint.load(tmp_path / "run" / LATEST)
    earlier.weights["model.vision_tower.encoder.layers.0.mlp.fc1.lora_A.weight"] = np.ones((4, 16), "f")
    earlier.save(tmp_path / "run" / LATEST)
    assert silotune.run(job, out=tmp_path / "run", resume=True).summary.rounds == 2
