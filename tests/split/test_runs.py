"""Whole runs: the commands, the run folder, and going on after either side has died."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import matthews_corrcoef

import silotune
from silotune.api.split import split_train
from silotune.api.split_using import split_predict
from silotune.data.record import Record
from silotune.split import trainer
from silotune.split.inference import matthews
from silotune.split.server import Access
from silotune.tasks.classification import single_label
from tests.split.rig import server, write_job


def adapter_of(result):
    return load_file(result.adapter / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def job(model_of, tmp_path_factory):
    training = {"checkpoint_every": 2, "batch_size": 4}
    return write_job(tmp_path_factory.mktemp("job"), model_of("llama"), training=training, server={"patience": 30.0})


@pytest.fixture(scope="module")
def unbroken(job):
    return split_train(job, local=True, out=job.parent / "unbroken")


def test_mixguard_learns_and_says_that_it_guarantees_nothing(command, model_of, tmp_path):
    training = {"batch_size": 12, "micro_batch_size": 12, "epochs": 2}
    defence = {"mode": "mixguard", "calibrate_every": 10}
    job = write_job(tmp_path, model_of("gpt2"), rows=120, defence=defence, training=training)
    code, out, _ = command("split", "train", job, "--local", "--out", "run")
    assert code == 0
    assert "no formal guarantee" in out
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["progress"]["step"]) == ("completed", 20)
    assert [each["step"] for each in summary["progress"]["calibrations"]] == [0, 10]
    assert summary["metrics"]["accuracy"] > 0.8
    for page in ("report.html", "adapter/README.md"):
        assert "no formal guarantee" in (tmp_path / "run" / page).read_text()
    assert not list((tmp_path / "run/server").rglob("*.safetensors"))
    assert "--record" in command("split", "attack", "run")[2]

    code, out, _ = command("split", "predict", "run", "test.csv", "--local")
    assert code == 0
    assert (
        np.mean([json.loads(line)["labels"] == [("no", "yes")[at % 2]] for at, line in enumerate(out.splitlines())])
        > 0.8
    )


def test_the_adapter_gives_the_same_predictions_unsplit(unbroken):
    texts = ["chest pain severe", "the patient has a cough since today mild"]
    for ours, plain in zip(
        split_predict(unbroken.folder, texts, local=True), silotune.predict(unbroken.folder, texts), strict=True
    ):
        assert ours.probabilities == pytest.approx(plain.probabilities, abs=1e-4)
        assert ours.probabilities["yes"] != pytest.approx(0.5, abs=1e-3)


def test_the_export_does_not_say_who_was_left_out(model_of, tmp_path):
    data = {"exclude": {"answer": ["MRN-0042"]}, "map": {"urgent": {"MRN-0043": "0"}}}
    run = split_train(write_job(tmp_path, model_of("gpt2"), data=data), local=True, out=tmp_path / "run")
    files = list(silotune.export(run.folder, tmp_path / "export").iterdir())
    assert "silotune.json" in [file.name for file in files]
    assert not [file.name for file in files if b"MRN-004" in file.read_bytes()]


def test_the_adapter_is_scored_unsplit_on_a_file(job, unbroken):
    (scores,) = silotune.evaluate(unbroken.folder, job.with_name("test.csv")).sites.values()
    assert scores.metrics.loss == pytest.approx(unbroken.summary.metrics.loss, abs=1e-3)


@pytest.mark.parametrize("override", ["defence.mode=mixguard", "defence.insertion=0.5", "lora.rank=2", "cut.back=0"])
def test_prediction_keeps_the_runs_defence_and_shape(unbroken, override):
    """The run's job spells every key out, so another `mode` would rename the defence and protect nothing."""
    with pytest.raises(silotune.InputError, match=f"another `{override.split('.')[0]}`"):
        split_predict(unbroken.folder, ["a cough"], local=True, overrides=[override])


@pytest.mark.parametrize(
    ("task", "mode", "tuning", "trained"),
    [
        ("generation", "mixguard", "full", {0, 1, 2}),
        ("generation", "hardened", "lora", {2}),
        ("multi-label", "denoised", "lora", {0, 1, 2}),
        ("classification", "naive-mixing", "lora", {0, 1, 2}),
        ("classification", "gradient-noise", "lora", {0, 1, 2}),
        ("classification", "client-only", "lora", {0, 2}),
    ],
)
def test_each_mode_trains_its_layers(model_of, tmp_path, task, mode, tuning, trained):
    scoring = {"metrics": ["rouge_l"], "answers": 3, "max_new_tokens": 4} if task == "generation" else {}
    tables = {"defence": {"mode": mode}, "training": {"mode": tuning, "micro_batch_size": 6}, "evaluation": scoring}
    result = split_train(write_job(tmp_path, model_of("gpt2"), task, 12, **tables), local=True, out=tmp_path / "run")
    tensors = load_file(next(result.adapter.glob("*.safetensors")))
    changed = [name for name, value in tensors.items() if ".h." in name and "lora_A" not in name and value.any()]
    assert {int(name.split(".h.")[1][0]) for name in changed} == trained
    assert result.summary.metrics.loss > 0
    assert (result.summary.metrics.rouge_l is not None) == (task == "generation")


def test_a_client_that_dies_between_the_two_checkpoints_resumes_to_the_same_adapter(
    job, unbroken, tmp_path, monkeypatch
):
    save = trainer.save_tensors

    def dies_at_step_4(path, tensors, header):
        if json.loads(header)["step"] == 4:
            raise KeyboardInterrupt
        save(path, tensors, header)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_tensors", dies_at_step_4)
        with pytest.raises(KeyboardInterrupt):
            split_train(job, local=True, out=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert sorted(file.stem for file in tmp_path.rglob("step-*")) == ["step-2", "step-4"]
    with pytest.raises(silotune.InputError, match="another `lora`"):
        split_train(job, local=True, out=tmp_path, resume=True, overrides=["lora.rank=2"])
    (tmp_path / "server").rename(tmp_path / "moved")
    with pytest.raises(silotune.InputError, match="no matching checkpoint of step 2"):
        split_train(job, local=True, out=tmp_path, resume=True)
    (tmp_path / "moved").rename(tmp_path / "server")

    steps, changes = [], ["training.micro_batch_size=1", "evaluation.answers=7"]
    result = split_train(
        job, local=True, out=tmp_path, resume=True, overrides=changes, on_step=lambda done, *_: steps.append(done)
    )
    assert steps == [3, 4, 5, 6]
    torch.testing.assert_close(adapter_of(result), adapter_of(unbroken), rtol=0, atol=1e-3)
    assert split_predict(tmp_path, ["a cough"], local=True)
    result.report.unlink()
    assert split_train(job, local=True, out=tmp_path, resume=True).summary == result.summary
    assert result.report.exists()


def test_training_outlives_a_restart_of_the_server(job, unbroken, model_of, tmp_path):
    steps = []
    with ExitStack() as running:
        address = running.enter_context(server(model_of("llama"), tmp_path / "state"))

        def restart(done, *_):
            steps.append(done)
            if steps == [1, 2, 3]:
                running.close()
                running.enter_context(server(model_of("llama"), tmp_path / "state", Access(address)))

        result = split_train(job, overrides=[f"server.address={address}"], out=tmp_path / "run", on_step=restart)
    assert steps == [1, 2, 3, 3, 4, 5, 6]
    torch.testing.assert_close(adapter_of(result), adapter_of(unbroken))


@pytest.mark.faults
def test_both_processes_can_be_killed(job, model_of, tmp_path):
    def start(*arguments):
        program = [sys.executable, "-c", "from silotune.cli.main import main; main()", "split", *map(str, arguments)]
        process = running.enter_context(subprocess.Popen(program, stdout=subprocess.PIPE, text=True))
        running.callback(process.kill)
        return process

    def serve(listen):
        process = start(
            "serve", model_of("llama"), "--listen", listen, "--state", tmp_path / "state", "--precision", "fp32"
        )
        return process, process.stdout.readline().split()[-1]

    def reach(process, step):
        assert any(line.startswith(f"Step {step} ") for line in process.stdout)

    longer = ["training.epochs=10", "training.checkpoint_every=5", "server.patience=300"]
    with ExitStack() as running:
        first, address = serve("127.0.0.1:0")
        train = ["train", job, "--server", address, "--out", tmp_path / "run", *(f"--set={each}" for each in longer)]
        client = start(*train)
        reach(client, 12)
        first.send_signal(signal.SIGKILL)
        first.wait()
        serve(address)
        reach(client, 36)
        client.send_signal(signal.SIGKILL)
        client.wait()
        assert start(*train, "--resume").wait(300) == 0
    expected = split_train(job, local=True, overrides=longer, out=tmp_path / "unbroken")
    torch.testing.assert_close(load_file(tmp_path / "run/adapter/adapter_model.safetensors"), adapter_of(expected))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--server HOST:PORT, or --local"),
        (["--server", "nowhere"], "HOST:PORT"),
        (["--local", "--server", "127.0.0.1:1"], "Leave out --server"),
        (["--local", "--set", "cut.front=2"], "leave the server none"),
        (["--local", "--set", "defence.mixng=signed"], "Did you mean 'mixing'"),
        (["--local", "--set", "defence.mode=mixguard", "--set", "data.public="], "Set `data.public`"),
        (["--local", "--set", "data.public=./train.csv"], "nobody's records"),
        (["--local", "--set", "labels=['no']"], "at least 2 `labels`"),
        (["--local", "--set", "data.label=lable"], "no column"),
        (["--local", "--resume"], "no run to resume"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(command, job, tmp_path, arguments, words):
    code, _, errors = command("split", "train", job, "--out", "run", *arguments)
    assert (code, errors.count("\n")) == (2, 1)
    assert words in errors
    assert not (tmp_path / "run").exists()


def test_an_encoder_cannot_be_split(command, model_of):
    code, _, errors = command("split", "serve", model_of("bert"), "--listen", "127.0.0.1:0")
    assert (code, "is a bert model" in errors) == (2, True)


def test_matthews_correlation_is_scikit_learns():
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=60)
    logits = generator.normal(size=(60, 3)) + np.eye(3)[labels]
    measures = single_label([Record(0, "", label=int(label)) for label in labels], logits, ["a", "b", "c"])
    assert matthews(measures) == pytest.approx(matthews_corrcoef(labels, logits.argmax(1)))


def test_a_damaged_checkpoint_or_a_lost_adapter_is_not_passed_over(job, unbroken, tmp_path):
    run = shutil.copytree(unbroken.folder, tmp_path / "run")
    checkpoint = run / "checkpoints/latest.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-512] + bytes(512))
    with pytest.raises(silotune.InputError, match=r"latest\.safetensors is missing or damaged"):
        split_predict(run, ["mild"], local=True)
    shutil.rmtree(run / "adapter")
    with pytest.raises(silotune.InputError, match="adapter is missing or damaged"):
        split_train(job, local=True, out=run, resume=True)
