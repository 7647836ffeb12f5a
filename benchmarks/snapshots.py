"""What snapshots save in time and memory. It makes its own cache and snapshots, and removes them.

python -m benchmarks.snapshots [--accel kvm] [--image NAME]

Without `--image` it needs root, and takes the tests' image from a private engine.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from sandbox_kernels import Sandbox, backends, locations, snapshots

BOOTS, STARTS, CLONES = 2, 5, 4
IDLE_SECONDS = 5
ARRAY = "import numpy\narray = numpy.arange(200 * 2**20 // 8)"


def timed(action):
    began = time.perf_counter()
    return action(), time.perf_counter() - began


def run(box, code):
    cell = box.run(code)
    assert cell.ok, cell.for_model()


def start(settings):
    """Seconds until it is ready, and until its first cell has run."""
    box, ready = timed(lambda: Sandbox(**settings).__enter__())
    with contextlib.closing(box):
        return ready, ready + timed(lambda: run(box, "1 + 1"))[1]


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def cached_megabytes(file):
    found = subprocess.run(
        ["fincore", "--bytes", "--noheadings", "--output=RES", file], capture_output=True, check=True
    )
    return int(found.stdout) / 2**20


def megabytes(snapshot, others):
    """For all processes of the clones, gateways too.

    Their PSS; that with all of the snapshot that is cached; and the PSS without the code that an emulator has made.
    """
    total = of_snapshot = translated = 0
    for process in set(psutil.Process().children(recursive=True)) - others:
        total += process.memory_full_info().pss
        for part in process.memory_maps(grouped=False):
            if part.path.startswith("/guest/memory"):
                of_snapshot += part.pss - part.anonymous
            elif part.perms == "rwxp":
                translated += part.pss
    file = snapshots.users().open(snapshot.id).machine / "memory"
    with_cache = (total - of_snapshot) / 2**20 + cached_megabytes(file)
    return total / 2**20, with_cache, (total - translated) / 2**20


def measure_starts(settings):
    # With a variable of the user's, a kernel boots and is not cached, so this is a boot and nothing else.
    boot = medians(start(settings | {"env": {"BOOT": "1"}}) for _ in range(BOOTS))
    first = start(settings)
    cached = medians(start(settings) for _ in range(STARTS))
    print(f"{'':34}{'ready':>8}{'first cell':>12}")
    for name, row in (
        ("a boot", boot),
        ("the boot that is cached", first),
        ("a start from the cache", cached),
    ):
        print(f"{name:34}{row[0]:7.2f}s{row[1]:11.2f}s")
    print(f"{'cache / boot (target 0.15)':34}{cached[0] / boot[0]:8.3f}{cached[1] / boot[1]:12.3f}")


def measure_clones(settings):
    others = set(psutil.Process().children(recursive=True))
    with Sandbox(**settings) as box:
        run(box, ARRAY)
        snapshot, seconds = timed(box.snapshot)
        print(f"with a 200 MB array: a snapshot of {snapshot.size / 2**20:.0f} MB {seconds:.2f} s", end=", ")
        print(f"a rollback {timed(lambda: box.rollback(snapshot))[1]:.2f} s", end=", ")
        forks, seconds = timed(lambda: box.fork(CLONES))
        print(f"fork({CLONES}) {seconds:.2f} s")
        for fork in forks:
            fork.close()
    figures = []
    with contextlib.ExitStack() as stack:
        for count in range(1, CLONES + 1):
            run(stack.enter_context(Sandbox.restore(snapshot)), "array.sum()")
            if count in (1, CLONES):
                time.sleep(IDLE_SECONDS)
                figures.append(megabytes(snapshot, others))
    one, all_of_them = figures
    print(f"{'idle, having read the array':34}{'PSS':>8}{'with cache':>12}{'no TCG code':>13}")
    for name, row in (("one clone", one), (f"{CLONES} clones", all_of_them)):
        print(f"{name:34}{row[0]:6.0f}MB{row[1]:10.0f}MB{row[2]:11.0f}MB")
    ratios = [many / single for many, single in zip(all_of_them, one, strict=True)]
    print(f"{'ratio (target 1.5)':34}{ratios[0]:8.2f}{ratios[1]:12.2f}{ratios[2]:13.2f}")


def tests_image(stack):
    from tests.containers.rig import images
    from tests.containers.rig.engines import PrivateDocker
    from tests.support import vms

    os.environ["XDG_CACHE_HOME"] = str(vms.fill_cache())
    engine = stack.enter_context(PrivateDocker())
    os.environ.update(engine.environ)
    return images.shipped(engine, "python")


def move_in(home):
    """A cache with the same boot files and disks, and no cached start."""
    shared = locations.cache_dir() / "vm"
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), JUPYTER_DATA_DIR=str(home / "data"))
    wanted = shutil.ignore_patterns("starts", "blank-*", "*.lock")
    shutil.copytree(shared, locations.cache_dir() / "vm", symlinks=True, ignore=wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accel", default="tcg", choices=("tcg", "kvm"))
    parser.add_argument("--image", help="one with ipykernel and numpy")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        image = arguments.image or tests_image(stack)
        backends.load("qemu").fetch(image, print)
        move_in(Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))))
        settings = {"backend": "qemu", "accel": arguments.accel, "image": image, "workspace_mode": "copy"}
        settings |= {"memory": "1G", "cpus": 1}
        print(f"{arguments.accel}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
        measure_starts(settings)
        print(f"load {os.getloadavg()[0]:.1f}")
        measure_clones(settings)
        print(f"load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
