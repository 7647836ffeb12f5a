import pytest

from tests.cli.terminal import Terminal


@pytest.fixture(scope="session", params=["docker", "podman"])
def engine(request):
    return request.getfixturevalue(f"{request.param}_engine")


@pytest.fixture(scope="session")
def target(request, engine):
    """The Python image, in `engine`."""
    return request.getfixturevalue(f"{engine.name}_backend")


@pytest.fixture
def terminal(tmp_path):
    with Terminal(tmp_path) as terminal:
        yield terminal
