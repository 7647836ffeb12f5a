"""Spares on the local backends other than bubblewrap."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(params=["docker", "podman", pytest.param("qemu", marks=pytest.mark.thorough)])
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


def test_a_restart_takes_a_spare_that_has_run_nothing(start, backend, workspace):
    kernel = start(backend, warm=1)
    kernel.run("open('/tmp/mark', 'w').close()")
    kernel.await_spare()
    (workspace / "later.txt").write_text("made after the spare")
    kernel.restart(now=True)
    assert kernel.status()["was_spare"]
    assert kernel.run("import os").count == 1
    assert kernel.value("os.path.exists('/tmp/mark')") is False
    assert kernel.value("open('later.txt').read()") == "made after the spare"
