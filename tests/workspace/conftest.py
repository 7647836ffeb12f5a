import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.workspace.hosts import Host


@pytest.fixture
def host(monkeypatch):
    root = Path(tempfile.mkdtemp(prefix="host-")).resolve()  # Short, so that sockets fit in it.
    for name in list(os.environ):
        if name.startswith(("JUPYTER", "IPYTHON", "XDG_", "PYTHON", "SANDBOX_KERNELS_")):
            monkeypatch.delenv(name)
    made = Host(root)
    monkeypatch.setenv("HOME", str(made.home))
    yield made
    shutil.rmtree(root)
