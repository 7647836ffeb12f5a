"""Real Firecracker, which needs a KVM that works. So its tests run on the emulated host, and are left out elsewhere.

That host has no container engine. It gets a disk of the image ready made, and a stand-in for Podman that names it.
"""

import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox_kernels import sparse
from sandbox_kernels.images.vm import boot_files, programs
from tests.support import emulated_host, emulated_host_kernel
from tests.support.groups import fixtures_of
from tests.support.targets import Target
from tests.support.vms import LEAN_IPYKERNEL

BINARIES = ("firecracker", "jailer")
SMALL_KERNEL = ["python", "-c", Path(emulated_host_kernel.__file__).read_text(), "{connection_file}"]

# As the share shows it, `mount` is setuid to the ordinary user.
_SET_UP = """
set -e
mkdir /srv
setpriv --no-new-privs mount -o nobarrier /dev/vda /srv
setpriv --no-new-privs mount --bind /srv/bin /usr/local/bin
for user in root tester; do
    mkdir -p /srv/$user/tmp /srv/$user/sandbox-kernels/vm/{builds}
    cp -r /srv/disks-1 /srv/$user/sandbox-kernels/vm
    ln -sfn /boot-files /srv/$user/sandbox-kernels/vm/{builds}/current
    chown -R $user /srv/$user
done
set +e
"""


def pytest_collection_modifyitems(items):
    if not emulated_host.is_here():
        items[:] = [item for item in items if "firecracker_backend" not in fixtures_of(item)]


def pytest_runtest_logreport(report):
    """A run there takes hours, so it tells of a failure at once."""
    if report.failed and emulated_host.is_here():
        print(f"\n{report.longreprtext}\n{report.capstderr}", flush=True)


def run_as(user, *arguments):
    """A line of the emulated host's script. The run gets a cgroup of its own to divide."""
    markers = "markers=root\nslow\nthorough\ntimeout\nxdist_group"  # It has no plugins, so no time limit.
    argv = ["-m", "pytest", "-v", "--no-skips", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    argv += ["-o", markers, *arguments]
    variables = {"XDG_CACHE_HOME": f"/srv/{user}", "TMPDIR": f"/srv/{user}/tmp"}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTHONUNBUFFERED": 1, "PYTHONDONTWRITEBYTECODE": 1}
    words = ["systemd-run", "--quiet", "--wait", "--pipe", f"--uid={user}", "--property=Delegate=yes"]
    words += [f"--setenv={name}={value}" for name, value in variables.items()]
    return shlex.join([*words, f"--working-directory={emulated_host.PROJECT}", sys.executable, *argv])


def run_on_a_host(script, root_disk, image_env, cache, results, timeout):
    """Like `emulated_host.run`, on a host that has Firecracker and the image."""
    with tempfile.TemporaryDirectory(dir=cache) as name, tempfile.TemporaryFile(dir=cache) as disk:
        files = Path(name)
        files.chmod(0o755)
        for folder in ("bin", "disks-1"):
            (files / folder).mkdir()
        for program in BINARIES:
            shutil.copy(programs.look_for(program), files / "bin" / program)
        shutil.copy(root_disk, files / "disks-1")
        env = [f"{name}={value}" for name, value in image_env.items()]
        image = {"Id": root_disk.stem.removeprefix("sha256-"), "Config": {"Env": env}}
        (files / "bin/podman").write_text(f"#!/bin/sh\necho {shlex.quote(json.dumps([image]))}\n")
        (files / "bin/podman").chmod(0o755)
        disk.truncate(32 << 30)
        options = ("-q", "-t", "ext4", "-O", "^has_journal,^metadata_csum,uninit_bg", "-d", files)
        mke2fs = programs.find("mke2fs", "e2fsprogs")
        programs.run(mke2fs, *options, f"/proc/self/fd/{disk.fileno()}", fds=[disk.fileno()])
        script = _SET_UP.format(builds=boot_files.current().parent.name) + script
        return emulated_host.run(script, cache, results, timeout, memory=5 << 30, disk=disk.fileno())


def has_on_disk(process, name):
    """Whether this is a VMM whose guest has written out an ext4 folder with a regular file of that name."""
    entry = bytes([len(name), 1]) + name.encode()
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/root/guest/scratch", "rb") as disk:
        parts = sparse.extents(disk.fileno())
        return any(entry in os.pread(disk.fileno(), end - start, start) for start, end in parts)
    return False


@pytest.fixture(scope="session")
def firecracker_backend():
    # Nested in an emulator, KVM is slow enough to be taken for broken.
    settings = {"backend": "firecracker", "command": LEAN_IPYKERNEL, "cpus": 1, "start_timeout": 9000}
    environ = {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"], "PODMAN_BINARY": "/usr/local/bin/podman"}
    return Target("firecracker", settings=settings, environ=environ, slowness=15, can_mount=False)
