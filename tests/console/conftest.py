import pytest
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from silotune.console import accounts
from tests.console.rig import Site


@pytest.fixture
def cheap_hashes(monkeypatch):
    """The real function at a small cost, since these tests make hundreds of hashes."""

    class Cheap:
        verify_phc_encoded = Argon2id.verify_phc_encoded

        def __new__(cls, **settings):
            return Argon2id(**settings | {"iterations": 1, "memory_cost": 64})

    monkeypatch.setattr(accounts, "Argon2id", Cheap)


@pytest.fixture
def site(tmp_path, model_of, cheap_hashes):
    with Site(tmp_path / "north", model_of("bert")).serving() as served:
        yield served
