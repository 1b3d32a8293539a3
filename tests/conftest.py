import pytest
import torch

from tests import tiny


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
