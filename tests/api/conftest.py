import tempfile

import pytest

from sandbox_kernels import Sandbox


@pytest.fixture(scope="session")
def box():
    """Shared by the tests that leave a kernel usable. The screen is on."""
    with Sandbox(memory="1G", max_output="20M") as box:
        box.run("pass")  # On a machine without cgroups, the first cell has a notice.
        yield box


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder where private workspaces go, for this process and its children."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
