import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "1a0077d"
HERE = Path(__file__).parent


class Release:
    """What the release stored, and in `seen` what it read back. make_stored.py describes the folders."""

    def __init__(self, root):
        self.root, self.live, self.finished = root, root / "live", root / "finished"
        self.seen = json.loads((root / "seen.json").read_text())

    def restore(self, stage, *names):
        """Fresh copies, at the paths where they were made. Returns the first."""
        shutil.rmtree(self.live, ignore_errors=True)
        for name in names:
            shutil.copytree(self.root / stage / name, self.live / name)
        return self.live / names[0]


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    git = ["git", "-C", HERE.parents[1]]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"the git history here lacks the released commit {RELEASE}; fetch it with `git fetch --unshallow`")
    tree = tmp_path_factory.mktemp("release")
    archive = subprocess.run([*git, "archive", RELEASE], stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


@pytest.fixture(scope="session")
def release(released_code, tmp_path_factory):
    tree, root = released_code, tmp_path_factory.mktemp("stored")
    environment = os.environ | {"PYTHONPATH": str(tree), "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    script = [sys.executable, "-P", HERE / "make_stored.py", root]
    made = subprocess.run(script, cwd=tree, env=environment, capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    return Release(root)
