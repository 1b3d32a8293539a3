"""What someone gets who installs Silotune, and has no checkout."""

import json
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import jobs
from tests.runtime.test_flwr_run import namespaces

pytestmark = pytest.mark.release


def demo(installation, *overrides):
    """The summary of a demo that was run by the installed copy."""
    where = installation.call("python", "-c", "import silotune; print(silotune.__file__)")
    assert Path(where.strip()).is_relative_to(installation.folder / "venv")
    installation.call("silotune", "demo", "--out", "demo", *overrides)
    run = installation.home / "demo"
    assert (run / "adapter/adapter_model.safetensors").is_file()
    assert (run / "report.html").is_file()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "completed"
    assert [site["privacy"]["epsilon"] for site in summary["sites"].values()] == [3.0, 2.0, 1.0]
    return summary


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel, repository):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = subprocess.check_output(["git", "ls-files", "silotune"], cwd=repository, text=True).split()
    assert packed == set(tracked)
    assert "silotune/py.typed" in packed


def test_the_wheel_runs_the_demo(from_wheel):
    scores = [site["metrics"]["macro_f1"] for site in demo(from_wheel)["sites"].values()]
    # Always answering with one class scores below 0.5.
    assert sum(scores) / len(scores) > 0.6


@pytest.mark.parametrize(
    ("override", "extra"),
    [
        ("tensorboard=true", "tensorboard"),
        ("compute.quantize=4bit", "qlora"),
        ("sites.north.train=hf:org/notes:train", "datasets"),
        ('evaluation.metrics=["bertscore"]', "scorers"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(from_wheel, model_of, tmp_path, override, extra):
    job = jobs.write_generation_job(tmp_path, model_of("llama"))
    message = from_wheel.refusal("run", job, "--set", override, "--out", tmp_path / "run")
    assert re.search(rf"pip install 'silotune\[{extra}\]'", message), message


def test_an_installed_user_goes_from_files_to_flwr_run(from_wheel, model_of):
    isolated, home = namespaces(), from_wheel.home
    for name in ("north", "north-test", "south"):
        jobs.write_notes(home / f"{name}.csv")
    files = ["north.csv", "north-test.csv", "south.csv"]
    from_wheel.call("silotune", "init", *files, "--model", model_of("bert"))
    said = from_wheel.call("silotune", "app", "job.toml", "--out", "my app", "--set", "rounds=1")
    assert [path.name for path in (home / "my app").iterdir()] == ["pyproject.toml"]

    # Both commands are run as they were printed.
    python, *arguments = shlex.split(re.search(r"extra `simulation`\. Install it with: (.*)", said)[1])
    assert Path(python).is_relative_to(from_wheel.folder)
    from_wheel.call(python, *arguments)
    env = from_wheel.env | {
        "FLWR_HOME": str(home / "flwr"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HF_HUB_OFFLINE": "1",
    }
    command = [*isolated, sys.executable, Path(__file__).with_name("on_loopback.py"), said.splitlines()[-1]]
    done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, timeout=900, check=False)
    assert f"Adapter: {home / 'my app/run/adapter'}" in done.stdout, done.stdout + done.stderr
    summary = json.loads((home / "my app/run/summary.json").read_text())
    assert summary["status"] == "completed"
    assert {name: site["privacy"]["unit"] for name, site in summary["sites"].items()} == {
        "north": "patient",
        "south": "patient",
    }


def test_an_install_from_git_runs_the_demo(from_git):
    assert list(demo(from_git, "--set", "rounds=1")["sites"]) == ["north", "harbour", "valley"]


def test_python_3_12_runs_the_demo(on_python_3_12):
    assert on_python_3_12.call("python", "--version").startswith("Python 3.12.")
    demo(on_python_3_12, "--set", "rounds=1")
    checked = on_python_3_12.call("silotune", "check", "demo/synthetic-data/job.toml", "--json")
    assert json.loads(checked)["files"]["sites.north"]["units_in_both"] == 0
