"""Fixtures for a private Kubernetes cluster. It starts when a test first asks for it."""

import contextlib

import pytest

from tests.containers.rig import images
from tests.containers.rig.engines import PrivateDocker, need
from tests.support.targets import Target

# So that many kernels fit on a small node.
SMALL_REQUESTS = "spec: {containers: [{resources: {requests: {cpu: 10m, memory: 32Mi}}}]}"


@pytest.fixture(scope="session")
def cluster():
    from tests.kubernetes import rig

    rig.check_programs()
    need("dockerd", "docker")
    with contextlib.ExitStack() as builder:
        archive = images.archive(lambda: builder.enter_context(PrivateDocker()), "python")
    with rig.Cluster(archive) as started:
        yield started


@pytest.fixture(scope="session")
def kubernetes_backend(cluster):
    from tests.kubernetes import rig

    (template := cluster.folder / "template.yaml").write_text(SMALL_REQUESTS)
    settings = {"backend": "kubernetes", "image": rig.IMAGE, "pod_template": str(template)}
    return Target("kubernetes", settings=settings, environ=cluster.environ(), slowness=2, is_remote=True)
