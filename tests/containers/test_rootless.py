"""An ordinary user, on an engine of their own."""

import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.containers.rig import images
from tests.containers.rig.engines import need
from tests.containers.rig.rootless import UID, Rootless

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=["docker", "podman"])
def rootless(request, docker_engine):
    need("rootlesskit", "newuidmap", request.param)
    with Rootless(request.param) as engine, images.archive(docker_engine, "bash").open("rb") as archive:
        engine.cli("load", stdin=archive)
        yield engine


def _run(engine, name, cell, *flags):
    notebook = engine.own(name) / "a.ipynb"
    nbformat.write(new_notebook(cells=[new_code_cell(cell)]), notebook)
    command = (Path(sys.executable).with_name("sandbox-kernels"), "run", notebook, "--kernel=sandbox-bash")
    return notebook.parent, engine.run(*command, f"--backend={engine.name}", "--policy=off", *flags)


def test_files_belong_to_the_caller(rootless):
    folder, done = _run(rootless, "files", "grep -E 'CapEff|NoNewPrivs' /proc/self/status > status.txt")
    assert done.returncode == 0, done.stdout + done.stderr
    made = folder / "status.txt"
    assert made.read_text().split() == ["CapEff:", "0" * 16, "NoNewPrivs:", "1"]
    assert (made.stat().st_uid, made.stat().st_gid, folder.stat().st_mode & 0o777) == (UID, UID, 0o700)
    assert rootless.containers() == []
    assert "Nothing here can enforce `memory`" in (folder / "a.out.ipynb").read_text()


def test_a_limit_that_was_asked_for_and_cannot_be_had_refuses_the_start(rootless):
    """This user has been delegated no cgroup."""
    folder, done = _run(rootless, "limits", "touch ran", "--memory=300M")
    assert done.returncode == 3 and "`memory`" in done.stdout + done.stderr
    assert not (folder / "ran").exists() and rootless.containers() == []
