"""Real Firecracker, on the emulated host, as whoever runs this. It boots once, with a small kernel."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

import psutil
import pytest

from sandbox_kernels import Sandbox, locations
from sandbox_kernels.control import live_gateways, reap_leftovers
from tests.support.firecracker import SMALL_KERNEL
from tests.support.kernel import eventually
from tests.support.processes import alive

STATE = """
import json, os, time
data = bytearray(b'x' * (20 << 20))
squares = (n * n for n in range(100))
next(squares), next(squares)
with open('/tmp/scratch', 'w') as file: file.write('kept'); file.flush(); os.fsync(file.fileno())
"""


def value(box, code):
    cell = box.run(f"print(json.dumps({code}))")
    assert cell.ok, cell.for_model()
    return json.loads(cell.stdout)


def vmms():
    return [each for each in psutil.Process().children(recursive=True) if each.name() == "firecracker"]


@pytest.fixture(scope="module")
def box(firecracker_backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, text in firecracker_backend.environ.items():
            patch.setenv(name, text)
        patch.setenv("JUPYTER_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        settings = firecracker_backend.settings | {"command": SMALL_KERNEL, "memory": "300M"}
        with Sandbox(**settings, policy="off") as started:
            assert started.run(STATE).ok
            yield started


def test_a_cell_runs_under_kvm_without_a_kvm_of_its_own(box):
    assert value(box, "6 * 7") == 42
    (vmm,) = vmms()
    assert "anon_inode:kvm-vcpu:0" in {os.readlink(fd) for fd in Path(f"/proc/{vmm.pid}/fd").iterdir()}
    assert " svm " in Path("/proc/cpuinfo").read_text()
    assert value(box, "' svm ' in open('/proc/cpuinfo').read()") is False


def status_of(task):
    return dict(line.split(":\t") for line in Path(f"/proc/{task}/status").read_text().splitlines())


def test_each_thread_of_the_vmm_has_its_own_seccomp_filter(box):
    """A build for the GNU C library has none."""
    (vmm,) = vmms()
    around = int(status_of(vmm.ppid())["Seccomp_filters"])
    filters = {
        each["Name"]: int(each["Seccomp_filters"]) for each in (status_of(t.id) for t in vmm.threads())
    }
    assert [filters[name] - around for name in ("firecracker", "fc_api", "fc_vcpu 0")] == [1, 1, 1]


def test_the_vmm_is_confined(box, tmp_path):
    (vmm,) = vmms()
    root, status = Path(f"/proc/{vmm.pid}/root"), status_of(vmm.pid)
    assert (0 in vmm.uids(), 0 in vmm.gids(), int(status["CapEff"], 16)) == (False, False, 0)
    assert status["NoNewPrivs"] == "1"
    for kind in ("mnt", "net", "pid", "ipc"):
        assert os.readlink(f"/proc/{vmm.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    assert not (root / tmp_path.relative_to("/")).exists()
    assert [os.access(root / "guest" / name, os.W_OK) for name in ("image", "scratch")] == [False, True]
    cgroup = Path(f"/proc/{vmm.pid}/cgroup").read_text().strip().removeprefix("0::")
    assert 300 << 20 < int(Path(f"/sys/fs/cgroup{cgroup}/memory.max").read_text()) < 1 << 30
    assert list((locations.cache_dir() / "vm/starting").iterdir()) == []
    if os.geteuid() == 0:  # The jailer leaves the program and its pid there, and no system.
        assert sorted(os.listdir(root)) == ["dev", "firecracker", "firecracker.pid", "guest", "run"]
    else:
        assert status["Seccomp"] == "2"


def test_forks_go_on_independently(box):
    with contextlib.ExitStack() as stack:
        clones = [stack.enter_context(clone) for clone in box.fork(2)]
        assert len({value(each, "os.urandom(16).hex()") for each in (box, *clones)}) == 3
        for number, clone in enumerate(clones):
            assert clone.run(f"data[0] = {number}\nfor _ in range({number}): next(squares)").ok
        for number, clone in enumerate(clones):
            asked = time.time()
            *found, now = value(clone, "[data[0], data.count(b'x'), next(squares), time.time()]")
            assert found == [number, (20 << 20) - 1, (2 + number) ** 2]
            assert asked - 1 < now < time.time() + 1
        assert value(box, "chr(data[0])") == "x"
        assert len({vmm.uids().real for vmm in vmms()}) == (3 if os.geteuid() == 0 else 1)


def test_a_snapshot_of_a_restored_machine_holds_all_of_it(box):
    box.rollback(box.snapshot())
    assert box.run("data[1] = 7").ok
    second = box.snapshot()
    assert box.run("del data; os.remove('/tmp/scratch')").ok
    box.rollback(second)
    assert value(box, "[data[1], data.count(b'x'), open('/tmp/scratch').read()]") == [
        7,
        (20 << 20) - 1,
        "kept",
    ]
    assert second.size < 300 << 20  # Less than its RAM.


def test_a_paused_machine_goes_on(box):
    box.pause()
    box.resume()
    assert value(box, "6 * 7") == 42


def test_the_vmm_dies_with_its_gateway(box):
    before = set(vmms())
    (clone,) = box.fork(1)
    with contextlib.closing(clone):
        (vmm,) = set(vmms()) - before
        (entry,) = live_gateways()  # The first one is in the module's runtime folder.
        gateway = psutil.Process(asyncio.run(entry.call("status"))["pid"])
        family = gateway.children(recursive=True)
        assert vmm in family
        gateway.kill()
        assert eventually(lambda: not alive(family))
    reap_leftovers()
    assert live_gateways() == []
