import pytest

from tests.network import rig


@pytest.fixture(scope="module", autouse=True)
def _own_settings():
    with rig.own_settings():
        yield
