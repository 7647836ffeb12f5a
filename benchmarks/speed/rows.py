"""The measures. Each yields rows of a title, a unit, a target, and samples by name, of which one is `plain`."""

import contextlib
import importlib.util
import subprocess
import sys
import time

import notebooks
import psutil
from kernels import Kernel, Kind

FORKED = {"preload": ["ipykernel"]}
DOCKER = {"backend": "docker"}
SPARE_SECONDS = 3.0
"""A pause between warm starts, in which the next spares get ready."""

MANY_OUTPUTS = "for n in range(10_000): display(n)"
LARGE_OUTPUT = "display({'image/png': 'A' * 50_000_000}, raw=True)"
NUMPY = "import numpy as np\na = np.random.default_rng(0).random((900, 900))\nfor _ in range(12): a @ a; np.sort(a)"


def interleaved(rounds, measures, pause=0.0, rehearsals=1):
    """Each round takes one sample of every measure, in turning order. Rehearsals are thrown away."""
    samples = {name: [] for name in measures}
    names = list(measures)
    for turn in range(rounds + rehearsals):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(measures[name]() * 1000)
            time.sleep(pause if name != "plain" else 0)
    return {name: values[rehearsals:] for name, values in samples.items()}


def starter(root, settings):
    kind = Kind(root, settings)

    def start():
        with Kernel(kind) as kernel:
            return kernel.start_seconds

    return start


def cold(root, options):
    kinds = {"plain": None, "bubblewrap": {}, "forked": FORKED}
    samples = interleaved(options.rounds, {name: starter(root, each) for name, each in kinds.items()})
    yield "cold start", "ms", "1.25", samples


def docker(root, options):
    if not options.docker:
        return
    measures = {"plain": starter(root, None), "docker": starter(root, DOCKER)}
    if importlib.util.find_spec("llm_sandbox"):
        measures["llm-sandbox"] = _start_llm_sandbox
    yield "cold start", "ms", "1.8", interleaved(options.rounds, measures)
    if "llm-sandbox" in measures:
        with Kernel(Kind(root, None)) as plain, _llm_sandbox() as session:
            plain.subscribe()
            cells = {"plain": lambda: plain.run("1+1"), "llm-sandbox": lambda: _timed(session.run, "1+1")}
            yield "round trip of `1+1`", "ms", "", interleaved(options.rounds, cells)


def _llm_sandbox():
    from llm_sandbox import InteractiveSandboxSession

    return InteractiveSandboxSession(lang="python")


def _start_llm_sandbox():
    began = time.perf_counter()
    with _llm_sandbox() as session:
        session.run("1+1")
        return time.perf_counter() - began


def _timed(function, *arguments, **keywords):
    began = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - began


def warm(root, options):
    for backend in ("bubblewrap", *["docker"] * options.docker, *options.warm):
        yield from _warm(root, options, {"plain": None, backend: {"backend": backend, "warm": 1}})


def _warm(root, options, kinds):
    rounds = max(1, options.rounds // 2 - 1)
    measures = {name: starter(root, each) for name, each in kinds.items()}
    yield "start with `warm`", "ms", "0.1", interleaved(rounds, measures, SPARE_SECONDS)
    with contextlib.ExitStack() as stack:
        kernels = {name: stack.enter_context(Kernel(Kind(root, each))) for name, each in kinds.items()}
        measures = {name: kernel.restart for name, kernel in kernels.items()}
        yield "restart with `warm`", "ms", "0.1", interleaved(rounds, measures, SPARE_SECONDS)


def cells(root, options):
    with Kernel(Kind(root, None)) as plain, Kernel(Kind(root, {})) as sandboxed:
        kernels = {"plain": plain.subscribe(), "bubblewrap": sandboxed.subscribe()}
        for title, target, rounds, *cell in (
            ("round trip of `1+1`", "1.25", options.rounds * 30, "1+1"),
            ("10,000 small outputs", "1.1", max(1, options.rounds // 5), MANY_OUTPUTS, 10_000),
            ("50 MB of display data", "2", max(1, options.rounds // 2), LARGE_OUTPUT, 1),
            ("CPU-bound numpy cell", "1.03", options.rounds, NUMPY),
        ):
            measures = {name: lambda k=kernel, cell=cell: k.run(*cell) for name, kernel in kernels.items()}
            yield title, "ms", target, interleaved(rounds, measures, rehearsals=int(cell[0] != MANY_OUTPUTS))


def batch(root, options):
    folder, results = root / "notebooks", {"plain": root / "plain", "run -j 2": root / "sandboxed"}
    notebooks.write(folder, options.notebooks)
    commands = {
        "plain": [notebooks.__file__, folder, results["plain"]],
        "run -j 2": ["-m", "sandbox_kernels", "run", "-j", "2", folder, "-o", results["run -j 2"]],
    }
    subprocess.run([sys.executable, "-c", notebooks.CELLS[0]], check=True)  # For a plain kernel's font cache.
    samples = {
        name: [_timed(subprocess.run, [sys.executable, *words], check=True, capture_output=True)]
        for name, words in commands.items()
    }
    for name, place in results.items():
        if sum('"image/png"' in each.read_text() for each in place.glob("*.ipynb")) != options.notebooks:
            raise RuntimeError(f"Figures are missing from the results of {name}.")
    yield f"{options.notebooks} notebooks", "s", "0.333", samples


def memory(root, options):
    samples = {}
    for name, settings in {"plain": None, "bubblewrap": {}, "forked": FORKED}.items():
        kind = Kind(root, settings)
        with contextlib.ExitStack() as stack:
            for _ in range(options.kernels):
                stack.enter_context(Kernel(kind))
            samples[name] = [sum(each.memory_full_info().pss for each in _family()) / options.kernels / 2**20]
    yield f"PSS for each of {options.kernels} idle kernels", "MB", "1.9; forked 0.9", samples


def crowd(root, options):
    """Here `plain` stands for the sandboxed kernels up to the tenth."""
    kind, count = Kind(root, FORKED), options.kernels * 2
    with contextlib.ExitStack() as stack:
        starts, trips = [], []
        for number in range(1, count + 1):
            kernel = stack.enter_context(Kernel(kind))
            starts.append(kernel.start_seconds * 1000)
            if number in (min(10, count - 1), count):
                kernel.subscribe()
                trips.append([kernel.run("1+1") * 1000 for _ in range(options.rounds * 20)])
            kernel.client.stop_channels()
        last = f"forked kernel {count}"
        yield "start, against kernel 10", "ms", "1", {"plain": starts[1:10], last: starts[-9:]}
        yield "round trip, against kernel 10", "ms", "1", {"plain": trips[0], last: trips[1]}


def idle(root, options):
    samples = {}
    for name, settings in {"plain": None, "bubblewrap": {}, "forked": FORKED}.items():
        with Kernel(Kind(root, settings)):
            time.sleep(3)  # The workspace's guard stays awake for a moment after a cell.
            before = _wakeups()
            time.sleep(5)
            samples[name] = [(_wakeups() - before) / 5]
    yield "wake-ups of an idle kernel", "a second", "no polling", samples


def _family():
    return psutil.Process().children(recursive=True)


def _wakeups():
    threads = (psutil.Process(thread.id) for process in _family() for thread in process.threads())
    return sum(sum(thread.num_ctx_switches()) for thread in threads)


ROWS = {each.__name__: each for each in (cold, docker, warm, cells, batch, memory, crowd, idle)}
