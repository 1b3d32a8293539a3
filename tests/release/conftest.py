"""New environments outside the checkout. These tests need a package index, and the demo's model."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYENV = {"PYENV_VERSION": "3.12"}


def call(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=3000, check=False)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


@dataclass(frozen=True)
class Installation:
    """A virtual environment, and beside it the folder in which its user works."""

    folder: Path

    @property
    def home(self):
        return self.folder / "work"

    @property
    def env(self):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "VIRTUAL_ENV"))}
        path = f"{self.folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
        return inherited | {"PATH": path, "PIP_CONSTRAINT": (ROOT / "constraints.txt").as_uri()}

    def call(self, program, *arguments):
        return call(self.folder / "venv/bin" / program, *arguments, cwd=self.home, env=self.env)

    def refusal(self, *arguments):
        command = [self.folder / "venv/bin/silotune", *arguments]
        done = subprocess.run(command, cwd=self.home, env=self.env, capture_output=True, text=True, check=False)
        assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
        return done.stderr


def install(folder, *requirement, python=sys.executable):
    installation = Installation(folder)
    installation.home.mkdir()
    call(python, "-m", "venv", "venv", cwd=folder)
    # Compiling every module of PyTorch takes longer than the checks themselves.
    installation.call("pip", "install", "--quiet", "--no-compile", *requirement)
    return installation


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that edits count and no build leaves files in the checkout."""
    copy = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Release"]):
        call(*git, *step, cwd=copy)
    return copy


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", repository, cwd=folder)
    return next(folder.glob("silotune-*.whl"))


@pytest.fixture(scope="session")
def from_wheel(wheel, tmp_path_factory):
    """As a site with no internet installs: from a folder of wheels alone."""
    wheels = tmp_path_factory.mktemp("wheels")
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--constraint", ROOT / "constraints.txt", wheel, cwd=wheels)
    offline = "--isolated", "--no-index", "--find-links", wheels, "silotune"
    installation = install(tmp_path_factory.mktemp("from-wheel"), *offline)
    shutil.rmtree(wheels)
    yield installation
    shutil.rmtree(installation.folder / "venv")


@pytest.fixture
def from_git(repository, tmp_path):
    yield install(tmp_path, f"git+{repository.as_uri()}")
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture
def on_python_3_12(request, tmp_path):
    python = os.environ.get("PYTHON312") or shutil.which("python3.12")
    if not python:
        pytest.fail("Put python3.12 on the PATH, or its path in the variable PYTHON312.")
    # pyenv lists every version on the PATH, and starts only the one that is selected.
    python = call(python, "-c", "import sys; print(sys.executable)", cwd=tmp_path, env=os.environ | PYENV).strip()
    yield install(tmp_path, request.getfixturevalue("wheel"), python=python)
    shutil.rmtree(tmp_path / "venv")
