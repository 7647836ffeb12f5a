import contextlib
import os
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


def _caller(kind):
    from sandbox_kernels.linux.host import find_program
    from tests.support.confining import ORDINARY_ID, PYTHON, Caller

    if not (find_program("bwrap") and os.path.exists(PYTHON)):
        pytest.skip(f"needs bwrap and {PYTHON}")
    if kind == "root" and os.geteuid() != 0:
        pytest.skip("needs root")
    return contextlib.closing(Caller(0 if kind == "root" else os.geteuid() or ORDINARY_ID))


@pytest.fixture(params=[pytest.param("root", marks=pytest.mark.root), "user"])
def caller(request):
    with _caller(request.param) as found:
        yield found


@pytest.fixture
def root():
    with _caller("root") as found:
        yield found


@pytest.fixture
def user():
    with _caller("user") as found:
        yield found
