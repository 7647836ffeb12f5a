import pytest

from tests.sync.pairs import Pair
from tests.workspace.conftest import host  # noqa: F401


@pytest.fixture
def pair(host):  # noqa: F811
    return lambda **settings: Pair(host, **settings)
