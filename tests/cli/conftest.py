import pytest

from tests.cli.terminal import Terminal


@pytest.fixture
def terminal(tmp_path):
    with Terminal(tmp_path) as terminal:
        yield terminal
