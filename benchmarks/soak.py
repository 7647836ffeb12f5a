"""Kernels under random kills, restarts and floods, and then a count of what they left behind.

Run it from the checkout, in a cgroup with a memory cap, for example:

    systemd-run --user --scope -p MemoryMax=8G -p Delegate=yes python -m benchmarks.soak --minutes 10
"""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import gc
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import processes
from tests.support.kernel import Kernel, eventually

SLEEP = "import time; print('asleep', flush=True); time.sleep(100)"
CELLS = {
    "sum": ("1 + 1", None),
    "flood": ("for _ in range(300): print('x' * 10_000, flush=True)", None),
    "comms": (
        "import comm; c = comm.create_comm('t')\nfor _ in range(50): c.send(buffers=[bytes(10**5)])",
        None,
    ),
    "crash": ("import ctypes; ctypes.string_at(0)", "SandboxDied"),
    "greed": ("hoard = [bytearray(b'x') * (50 << 20) for _ in range(12)]", "MemoryLimitExceeded"),
}
ACTIONS = {
    "sum": 8,
    "flood": 3,
    "comms": 2,
    "crash": 1,
    "greed": 1,
    "interrupt": 2,
    "kill": 1,
    "restart": 1,
    "gateway": 1,
}


def act(kernel: Kernel, action: str) -> None:
    """Raises if a reply is lost or wrong."""
    if action in CELLS:
        code, expected = CELLS[action]
        request = kernel.send(code)
    else:
        request, expected = (
            kernel.send(SLEEP),
            "KeyboardInterrupt" if action == "interrupt" else "SandboxDied",
        )
        kernel.printed(request, "asleep")
    if action == "gateway":  # Nobody is left to reply.
        psutil.Process(kernel.status()["pid"]).kill()
        assert eventually(lambda: not kernel.manager.is_alive())
        kernel.client.stop_channels()
        kernel.restart(now=True)
        kernel.reconnect()
        return
    if action == "interrupt":
        kernel.manager.interrupt_kernel()
    elif action == "kill":
        kernel.manager.signal_kernel(9)
    elif action == "restart":
        kernel.restart(now=True)
    result = kernel.collect(request)
    # A restart interrupts first, and the interrupt may be quicker than the kill.
    wanted = {expected, "KeyboardInterrupt"} if action == "restart" else {expected}
    assert result.ename in wanted and result.states == ["busy", "idle"], (
        action,
        result.content,
        result.states,
    )
    if action in ("crash", "greed", "kill"):
        kernel.restart(now=True)


def descriptors(kernel: Kernel) -> int:
    """The gateway's, at rest. pyzmq opens seven at its first large message, and keeps them."""
    act(kernel, "flood")
    gateway = psutil.Process(kernel.status()["pid"])
    time.sleep(2)
    return int(gateway.num_fds())


def live(folder: Path, seed: int, until: float, rest: float, ids: set[str]) -> collections.Counter[str]:
    chance, done = random.Random(seed), collections.Counter[str]()
    with Kernel(folder, policy="off", memory="300M", cpus=1, max_output="1M") as kernel:
        idle = descriptors(kernel)
        while time.monotonic() < until:
            [action] = chance.choices(list(ACTIONS), list(ACTIONS.values()))
            act(kernel, action)
            done[action] += 1
            ids.update(processes.sandbox_ids(os.environ["JUPYTER_RUNTIME_DIR"]))
            time.sleep(chance.uniform(0, 2 * rest))
        done["descriptors that gateways gained"] = max(descriptors(kernel) - idle, 0)
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--kernels", type=int, default=8)
    parser.add_argument("--rest", type=float, default=1, help="mean seconds between one kernel's actions")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        home, work, ids = Path(root, "home"), Path(root, "work"), set[str]()
        work.mkdir()
        os.environ.update(HOME=str(home), JUPYTER_RUNTIME_DIR=str(home / "run"))

        def soak(minutes: float) -> collections.Counter[str]:
            until = time.monotonic() + minutes * 60
            with concurrent.futures.ThreadPoolExecutor(options.kernels) as pool:
                lives = [pool.submit(live, work, n, until, options.rest, ids) for n in range(options.kernels)]
            gc.collect()
            return sum((each.result() for each in lives), collections.Counter())

        soak(0)  # Libraries open some descriptors once.
        before = psutil.Process().num_fds()
        done = soak(options.minutes)
        left = {
            "processes": processes.mentioning(*ids)
            + processes.alive(psutil.Process().children(recursive=True)),
            "cgroups": processes.cgroups_named(*ids),
            "files": processes.files_in(home / "run") + processes.files_in(work),
            "descriptors": max(psutil.Process().num_fds() - before, 0)
            + done["descriptors that gateways gained"],
        }
    print(f"{len(ids)} sandboxes, no reply lost: {dict(done)}\nLeft behind: {left}")
    return int(any(left.values()))


if __name__ == "__main__":
    sys.exit(main())
