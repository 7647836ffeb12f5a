"""Fixtures for a private Kubernetes cluster. It runs from the first test that asks for it to the last."""

import contextlib

import pytest

from tests.containers.rig import images
from tests.containers.rig.engines import PrivateDocker, need
from tests.support.targets import Target

# So that many kernels fit on a small node.
SMALL_REQUESTS = "spec: {containers: [{resources: {requests: {cpu: 10m, memory: 32Mi}}}]}"

_RUNNING = pytest.StashKey()


def _needs_it(item):
    return any(mark.args == ("kubernetes",) for mark in item.iter_markers("xdist_group"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Even an idle cluster takes processor time from the tests that follow."""
    try:
        return (yield)
    finally:
        running = item.config.stash.get(_RUNNING, None)
        if running and _needs_it(item) and item is next(filter(_needs_it, reversed(item.session.items))):
            running.close()


@pytest.fixture(scope="session")
def cluster(request):
    from tests.kubernetes import rig

    rig.check_programs()
    need("dockerd", "docker")
    with contextlib.ExitStack() as builder:
        archive = images.archive(lambda: builder.enter_context(PrivateDocker()), "python")
    with rig.Cluster(archive) as started:
        request.config.stash[_RUNNING] = started
        yield started


@pytest.fixture(scope="session")
def kubernetes_backend(cluster):
    from tests.kubernetes import rig

    (template := cluster.folder / "template.yaml").write_text(SMALL_REQUESTS)
    settings = {"backend": "kubernetes", "image": rig.IMAGE, "pod_template": str(template)}
    return Target(
        "kubernetes",
        settings=settings,
        environ=cluster.environ(),
        slowness=2,
        is_remote=True,
        can_mount=False,
    )
