import pytest

from sandbox_kernels.guest.services import sync
from tests.sync.pairs import Pair
from tests.workspace.conftest import host  # noqa: F401


@pytest.fixture
def pair(host, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sync, "_processes", lambda: ["self"])  # This process stands for the whole sandbox.
    return lambda **settings: Pair(host, **settings)
