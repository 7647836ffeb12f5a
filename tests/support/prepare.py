"""Builds what the tests keep between runs, which they would otherwise build when they first need it.

python -m tests.support.prepare [images] [vms] [disks]
"""

import os
import sys

import pytest

from sandbox_kernels import backends
from tests.containers.rig import images
from tests.containers.rig.engines import PrivateDocker, need
from tests.support import emulated_host, vms


def shipped_images():
    need("dockerd", "docker", "ip")
    with PrivateDocker() as engine:
        for name in ("python", "bash", "r"):
            images.archive(engine, name)


def boot_files():
    emulated_host.drivers(vms.fill_cache())


def root_disk():
    """For the tests of snapshots."""
    need("dockerd", "docker", "ip")
    with PrivateDocker() as engine:
        os.environ.update(engine.environ, XDG_CACHE_HOME=str(vms.CACHE))
        backends.load("qemu").fetch(images.shipped(engine, "python"), print)


if __name__ == "__main__":
    parts = {"images": shipped_images, "vms": boot_files, "disks": root_disk}
    for part in sys.argv[1:] or parts:
        try:
            parts[part]()
        except pytest.skip.Exception as lack:
            sys.exit(f"Cannot prepare {part}: {lack}")
