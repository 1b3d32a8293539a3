import sys

import pytest
import torch

from silotune.cli.main import main
from tests import tiny


@pytest.fixture(autouse=True)
def same_inputs():
    """A test draws the same tensors whatever ran before it. No seed reaches the product's secret noise."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model of a family, built on first use."""
    root = tmp_path_factory.mktemp("models")

    def folder(family):
        if not (root / family).exists():
            tiny.save_model(root / family, family)
        return str(root / family)

    return folder


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in this process, and give its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["silotune", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
