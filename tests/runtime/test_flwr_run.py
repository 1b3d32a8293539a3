"""The same two apps under Flower's own command, SuperLink and Ray."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flwr.cli.build import build_fab_from_disk
from safetensors.numpy import load_file

import silotune
from tests import jobs

ROOT = Path(__file__).parents[2]


def namespaces():
    """New network and process namespaces. Flower leaves a SuperLink running, which ends with the latter."""
    for user in ([], ["--map-root-user"]):
        command = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "--"]
        probe = [*command, "ip", "link", "set", "lo", "up"]
        if shutil.which("unshare") and not subprocess.run(probe, capture_output=True, check=False).returncode:
            return command
    return pytest.skip("Ray may only start in a loopback-only network namespace; that needs Linux, unshare and ip")


def flwr_run(tmp_path, run_config):
    pytest.importorskip("ray")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(tmp_path / "flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HF_HUB_OFFLINE": "1",
    }
    command = [*namespaces(), sys.executable, Path(__file__).with_name("flower_engine.py"), run_config]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400, check=False)
    return done.stdout + done.stderr


def test_flwr_run_gives_the_same_adapter_as_the_embedded_run(tmp_path, model_of):
    # Three sites on Flower's default of two nodes.
    job = jobs.write_job(tmp_path, model_of("bert"), jobs.SITES, privacy={"mechanism": "none"}, rounds=2, seed=7)
    embedded = silotune.run(job, out=tmp_path / "embedded")
    log = flwr_run(tmp_path, f"job='{job}' out='{tmp_path / 'flower'}'")
    assert f"Adapter: {tmp_path / 'flower/adapter'}" in log, log
    ours, theirs = (load_file(tmp_path / run / "adapter/adapter_model.safetensors") for run in ("embedded", "flower"))
    assert ours.keys() == theirs.keys()
    assert all(np.allclose(ours[name], theirs[name], atol=1e-5) for name in ours)
    assert all(value.any() for name, value in theirs.items() if "lora_B" in name)
    summary = json.loads((tmp_path / "flower/summary.json").read_text())
    assert summary["sites"]["east"]["metrics"]["accuracy"] == embedded.summary.sites["east"].metrics.accuracy


@pytest.mark.release
def test_with_no_job_flwr_run_trains_the_demo_privately(tmp_path, model_of):
    log = flwr_run(tmp_path, f"out='{tmp_path / 'run'}' set='model={model_of('bert')}; rounds=1'")
    assert "harbour: macro-F1" in log, log
    sites = json.loads((tmp_path / "run/summary.json").read_text())["sites"]
    assert [site["privacy"]["epsilon"] for site in sites.values()] == [3.0, 2.0, 1.0]


def test_the_bundle_holds_code_only(tmp_path):
    shutil.copytree(ROOT / "silotune", tmp_path / "app/silotune")
    for name in ("pyproject.toml", "LICENSE", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "app")
    for name in ("notes.json", "data/a.jsonl", "silotune/data/b.json", "site.toml", "runs/x/c.md", "x/silotune/d.py"):
        (tmp_path / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "app" / name).write_text("patient = 1")
    names = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(tmp_path / "app"))).namelist()
    assert "silotune/client_app/app.py" in names
    others = {name for name in names if not (name.startswith("silotune/") and name.endswith(".py"))}
    assert others <= {"pyproject.toml", ".info/CONTENT", "LICENSE"}
