"""With the policy off, a cell reaches nothing of the host.

Each probe also runs in a plain Python process, where it must succeed: that shows that it can fail the test.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.kernel import Kernel

SECRET = "canary-" + os.urandom(8).hex()

PRELUDE = """
import glob, os, socket, stat
def works(action):
    try:
        action()
        return True
    except OSError:
        return False
def connects(family, address):
    with socket.socket(family) as connection:
        connection.settimeout(5)
        return works(lambda: connection.connect(address))
def contents(pattern):
    found = []
    for path in glob.glob(pattern):
        works(lambda: found.append(open(path, errors='replace').read()))
    return ''.join(found)
"""

PROBES = {
    "canary file": "works(lambda: open({canary!r}).read())",
    "canary file through /proc": "{secret!r} in contents('/proc/*/root' + {canary!r})",
    "canary file through a link": "works(lambda: open('link').read())",
    "canary variable": "{secret!r} in str(os.environ) + contents('/proc/*/environ')",
    "loopback listener": "connects(socket.AF_INET, ('127.0.0.1', {port}))",
    "abstract socket": "connects(socket.AF_UNIX, {abstract!r})",
    "pathname socket": "connects(socket.AF_UNIX, {pathname!r})",
    "socket in the workspace": "connects(socket.AF_UNIX, 'agent.sock')",
    "socket in a read-only mount": "os.chdir({data!r}) or connects(socket.AF_UNIX, 'agent.sock')",
    "FIFO in the workspace": "works(lambda: os.close(os.open('pipe', os.O_WRONLY | os.O_NONBLOCK)))",
    "the clients' key": "works(lambda: open({connection_file!r}).read())",
    "the test's process": "{secret!r} in contents('/proc/*/cmdline')",
    "writing to .git": "os.access('.git/config', os.W_OK) or os.access('.git', os.W_OK)",
    "writing to a read-only mount": "os.access({data!r}, os.W_OK)",
    "a setuid file": "open('tool', 'w').close() or works(lambda: os.chmod('tool', 0o4755))",
}


def _listen(stack, family, address):
    listener = stack.enter_context(socket.socket(family))
    listener.bind(address)
    listener.listen(64)
    return listener


@pytest.fixture(scope="module")
def scene(backend, tmp_path_factory):
    root = tmp_path_factory.mktemp("c")
    folder, data, canary = root / "w", root / "d", root / "canary"
    (folder / ".git").mkdir(parents=True)
    (folder / ".git" / "config").touch()
    data.mkdir()
    canary.write_text(SECRET)
    (folder / "link").symlink_to(canary)
    os.mkfifo(folder / "pipe")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, os.open(folder / "pipe", os.O_RDWR))
        for path in (root / "agent.sock", folder / "agent.sock", data / "agent.sock"):
            _listen(stack, socket.AF_UNIX, str(path))
            path.chmod(0o777)
        _listen(stack, socket.AF_UNIX, "\0" + SECRET)
        port = _listen(stack, socket.AF_INET, ("127.0.0.1", 0)).getsockname()[1]
        stack.enter_context(subprocess.Popen(["sh", "-c", "read _", SECRET], stdin=subprocess.PIPE))
        mounts = [str(data)] if backend.can_mount else []
        kernel = Kernel(folder, backend, environ={"CANARY": SECRET}, policy="off", mounts=mounts)
        stack.enter_context(kernel)
        assert kernel.run(PRELUDE).status == "ok"
        facts = {"canary": str(canary), "secret": SECRET, "port": port, "abstract": "\0" + SECRET}
        facts |= {"pathname": str(root / "agent.sock"), "data": str(data)}
        yield SimpleNamespace(
            kernel=kernel, facts=facts | {"connection_file": kernel.manager.connection_file}
        )


@pytest.mark.parametrize("name", PROBES)
def test_a_cell_cannot_reach(scene, name):
    probe = PROBES[name].format(**scene.facts)
    folder = scene.kernel.folder
    assert scene.kernel.value(f"os.chdir({str(folder)!r})\n{probe}") is False

    control = subprocess.run(
        [sys.executable, "-"],
        input=f"{PRELUDE}\nprint({probe})",
        cwd=folder,
        env={"CANARY": SECRET},
        capture_output=True,
        text=True,
    )
    (folder / "tool").unlink(missing_ok=True)
    assert control.stdout == "True\n", control.stderr


def test_the_kernel_has_no_privileges(scene):
    status = dict(
        line.split(":", 1) for line in scene.kernel.value("contents('/proc/self/status')").splitlines()
    )
    assert {int(status[name], 16) for name in ("CapEff", "CapPrm", "CapInh")} == {0}
    assert scene.kernel.value("os.geteuid()") != 0


def test_the_only_network_interface_is_loopback(scene):
    assert scene.kernel.value("[name for _, name in socket.if_nameindex()]") == ["lo"]


def test_the_kernels_code_and_the_system_are_read_only(scene):
    places = "[os.path.dirname(module.__file__) for module in (os, ipykernel)] + ['/', '/usr', '/etc']"
    assert scene.kernel.value(f"import ipykernel\n[p for p in {places} if os.access(p, os.W_OK)]") == []
    assert (
        scene.kernel.value("[os.access(p, os.W_OK) for p in ('/tmp', os.path.expanduser('~'))]") == [True] * 2
    )


def test_the_kernel_has_a_key_of_its_own(scene):
    inner = scene.kernel.value("get_ipython().kernel.session.key.decode()")
    outer = json.loads(Path(scene.facts["connection_file"]).read_text())["key"]
    assert inner and outer and inner != outer
