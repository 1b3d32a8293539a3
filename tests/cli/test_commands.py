import csv
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from silotune.client_app import training_round
from tests import jobs

SILOTUNE = str(Path(sys.executable).with_name("silotune"))


@pytest.fixture
def job(tmp_path, model_of):
    return jobs.write_job(tmp_path, model_of("bert"), rounds=2)


def test_plan_run_predict_export(command, job, tmp_path):
    code, out, _ = command("plan", job)
    assert (code, "epsilon 4, delta 1e-05, for each patient" in out) == (0, True)
    assert json.loads(command("plan", job, "--json")[1])["sites"]["north"]["steps"] == 4
    assert not (tmp_path / "runs").exists()

    code, out, err = command("run", job)
    assert (code, err) == (0, "")
    assert "% of the job's budget used" in out
    assert "majority" in out
    assert out.endswith(f"Adapter: {tmp_path}/runs/job/adapter\n")
    assert command("run", job)[1].endswith("runs/job-2/adapter\n")

    assert command("export", "runs/job", "--out", "bare")[0] == 0
    shutil.rmtree(tmp_path / "runs")
    typed = json.loads(command("predict", "bare", "--text", "severe cough")[1])
    (tmp_path / "new.csv").write_text("id;story\n1;severe cough\n2;\n")
    assert command("predict", "bare", "new.csv", "--set", "text={story}", "--out", "out.csv")[0] == 0
    first, _ = csv.DictReader((tmp_path / "out.csv").open())
    assert float(first["p(urgent)"]) == pytest.approx(typed["probabilities"]["urgent"], abs=1e-5)
    assert command("predict", "bare", "--text", "x", "--out", "out.csv")[0] == 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("sites.north.train=nowhere.csv", ["nowhere.csv"]),
        ("data.text={notes}", ["'notes'", "'note'"]),
        ("training.learning_rat=0.1", ["learning_rat", "Did you mean 'learning_rate'?"]),
        ('labels=["routine","critical"]', ["urgent", "north.csv"]),
        ("privacy.epsilon=nan", ["privacy.epsilon", "finite"]),
        ("privacy.epsilon=0.001", ["cannot be met", "Raise the epsilon"]),
        ("privacy.epsilon=", ["no budget", 'mechanism = "none"']),
        ("sites.north.lifetime_epsilon=1", ["north", "permits 1"]),
        ("model=./no/such/folder", ["no/such/folder", "Check"]),
        ('lora.target_modules=["qery"]', ["Did you mean 'query'?"]),
        ("server.quorum=3", ["only 2 sites"]),
        ("validation=north.csv", ["public validation file"]),
        ("start_from=nowhere", ["neither a run folder nor an adapter"]),
        ("compute.device=cuda:99", ["GPUs"]),
        ("rounds", ["key=value"]),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(command, job, tmp_path, override, words):
    code, out, err = command("run", job, "--out", "run", "--set", override)
    assert (code, out, err.count("Error:"), "Traceback" in err) == (2, "", 1, False)
    assert [word for word in words if word not in err] == []
    assert not (tmp_path / "run").exists()


def test_a_model_that_will_not_download(job, tmp_path):
    arguments = [SILOTUNE, "run", job, "--out", tmp_path / "run", "--set", "model=nobody/nothing"]
    done = subprocess.run(
        arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, check=False
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "nobody/nothing" in done.stderr


def test_remote_code_is_refused(command, job, tmp_path, model_of):
    model = shutil.copytree(model_of("bert"), tmp_path / "code")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code, _, err = command("run", job, "--out", "run", "--set", f"model={model}")
    assert (code, "needs no code of its own" in err) == (2, True)
    assert not any((tmp_path / name).exists() for name in ("run", "ran"))


def test_an_out_folder_that_holds_anything_is_left_alone(command, job, tmp_path):
    command("run", job, "--out", "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out, words in (("run", "--resume"), (".", "not an empty folder"), ("north.csv", "not an empty folder")):
        code, _, err = command("run", job, "--out", out)
        assert (code, words in err) == (2, True)
    assert command("demo", "--out", "run")[0] == 2
    assert command("run", job, "--out", "other", "--resume")[0] == 2
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_failed_run_exits_with_1(command, job, tmp_path, monkeypatch):
    monkeypatch.setattr(training_round, "train", None)
    code, _, err = command("run", job, "--out", "run")
    assert (code, "0 usable updates" in err) == (1, True)
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"


def test_names_stay_text_in_tables_and_spreadsheets(command, job, tmp_path):
    names = ['labels=["=1+1","[red]@x"]', 'data.map={triage={routine="=1+1",urgent="[red]@x"}}']
    command("run", job, "--out", "run", "--set", names[0], "--set", names[1])
    command("predict", "run", "north-test.csv", "--out", "out.csv")
    predictions = {row["prediction"] for row in csv.DictReader((tmp_path / "out.csv").open())}
    assert predictions <= {"'=1+1", "[red]@x"}
    assert "`=1+1`, `[red]@x`" in (tmp_path / "run/adapter/README.md").read_text()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_process_resumes(command, job, tmp_path, how):
    arguments = ["run", job, "--out", tmp_path / "run", "--set", "rounds=40"]
    # A shell's background job inherits an ignored SIGINT, which a terminal's command does not.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([SILOTUNE, *arguments], preexec_fn=listen, **pipes) as process:
        next(line for line in process.stdout if line.startswith("Round 2 "))
        process.send_signal(how)
        _, err = process.communicate(timeout=60)
    assert ("--resume" in err, "Traceback" in err) == (how == signal.SIGINT, False)
    code, out, _ = command(*arguments, "--resume")
    assert (code, "Round 2 " in out, "Round 39 " in out) == (0, False, True)
    for site in json.loads((tmp_path / "run/summary.json").read_text())["sites"].values():
        charged = sum(event["steps"] for event in site["privacy"]["events"])
        assert 78 <= site["steps"] <= charged <= 80


def test_a_terminal_gets_bars_with_each_sites_score_and_budget(job, tmp_path):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([SILOTUNE, "run", job, "--out", tmp_path / "run"], stdout=theirs, env=env) as process:
        os.close(theirs)
        screen = b""
        while b"Adapter:" not in screen:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == 0
    bars = [line for line in screen.decode().splitlines() if "━" in line and "south" in line]
    assert all(word in bars[-1] for word in ("4/4", "macro-F1", "of the job's budget used"))


def test_help_imports_nothing_heavy():
    script = "import sys, silotune.cli.main; print(sorted({'torch', 'flwr', 'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
