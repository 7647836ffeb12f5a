"""What the guard of a mounted workspace costs, and how far a cell gets past `min_free_disk`.

    python -m benchmarks.workspace_guard [FOLDER]

FOLDER is an empty file system of its own, of 1 to 4 GB. It gets filled.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from sandbox_kernels.settings import resolve
from sandbox_kernels.workspace import Guard, prepare
from tests.support.kernel import Kernel

WRITERS = {
    "write": "file.write(block)",
    "fallocate, 64M a call": "os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, 64 << 20)",
}


def fill(folder, files):
    for number in range(files):
        path = folder / str(number // 100) / f"{number}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(number))


def plan(folder, **settings):
    chosen = resolve(str(folder), overrides=settings)
    return chosen, prepare(
        chosen,
        folder=str(folder),
        backend="bubblewrap",
        host_environment=True,
        spec_env={},
        session=None,
        private=(),
    )


def cpu_time(action, times):
    samples = []
    for _ in range(times):
        started = time.process_time()
        action()
        samples.append(time.process_time() - started)
    return statistics.median(samples)


def costs(files):
    with tempfile.TemporaryDirectory() as name:
        fill(folder := Path(name), files)
        for each in (".git", ".venv", ".vscode"):
            (folder / each).mkdir()
        (folder / ".env").touch()
        planning = cpu_time(lambda: plan(folder), 7)
        settings, prepared = plan(folder)
        started = time.process_time()
        guard = Guard(settings, prepared.plan, prepared.survey, prepared.workspace, mock.Mock())
        (guard.before_cell() or int)()
        starting = time.process_time() - started
        cell = cpu_time(
            lambda: [(job or int)() for job in (guard.before_cell(), guard.after_cell(None))], 1000
        )
        guard.close()
    print(
        f"{files:>7,} files: plan {planning * 1e3:.0f} ms, guard {starting * 1e3:.1f} ms, cell {cell * 1e6:.0f} µs"
    )


def overshoot(folder, step):
    floor = shutil.disk_usage(folder).free // 2 - (1 << 20)
    code = f"import os\nblock = bytes(1 << 20)\nwith open('large', 'wb') as file:\n    while True: {step}"
    with Kernel(folder, policy="off", min_free_disk=floor) as kernel:
        kernel.run(code)
    free = shutil.disk_usage(folder).free
    os.unlink(Path(folder, "large"))
    return floor - free


if __name__ == "__main__":
    for count in (0, 10_000, 100_000):
        costs(count)
    for label, step in WRITERS.items() if sys.argv[1:] else ():
        found = sorted(overshoot(sys.argv[1], step) >> 20 for _ in range(5))
        print(f"overshoot by {label}: {found} MiB")
