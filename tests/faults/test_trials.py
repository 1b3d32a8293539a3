"""The seeded fault test. trials.py says what passes, and how to run more of it."""

import subprocess
import sys
from pathlib import Path

import pytest

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def run_trials(tmp_path, *options):
    try:
        subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", tmp_path], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot mount a file system under `unshare`")
    command = [*OWN_MOUNTS, sys.executable, "-m", "tests.faults.trials", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_fault_in_each_command(tmp_path):
    assert "16 of 16 trials passed" in run_trials(tmp_path, "--trials", "16", "--jobs", "dp-sgd")


@pytest.mark.faults
def test_every_kind_of_job(tmp_path):
    assert "96 of 96 trials passed" in run_trials(tmp_path, "--trials", "96")
