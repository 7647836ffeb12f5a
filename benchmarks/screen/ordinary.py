"""How often the screen refuses ordinary notebooks, and how long a cell takes.

    python benchmarks/screen/ordinary.py FOLDER... [--policy standard] [--list]

Each notebook is screened cell by cell, in order, with a new Screen and no granted variables.
"""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path

from sandbox_kernels.client.notebooks import language_of, read_notebook
from sandbox_kernels.errors import SettingsError
from sandbox_kernels.policy import Screen, SecurityPolicy
from sandbox_kernels.policy.verdict import source_lines


def screen_notebook(path, policy):
    """Yield the code, verdict and seconds of each cell that is not blank."""
    notebook = read_notebook(path)
    screen = Screen([policy], language=language_of(notebook) or "python", workspace="/home/user/project")
    for cell in notebook.cells:
        if cell.cell_type == "code" and cell.source.strip():
            start = time.thread_time()
            verdict = screen.check(cell.source)
            yield cell.source, verdict, time.thread_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--policy", default="standard")
    parser.add_argument("--list", action="store_true", help="show each refusal")
    options = parser.parse_args()
    policy = SecurityPolicy.load(options.policy)
    times, rules, counts = [], Counter(), Counter()
    for path in sorted(path for folder in options.folders for path in folder.rglob("*.ipynb")):
        try:
            cells = list(screen_notebook(path, policy))
        except SettingsError:
            counts["unreadable"] += 1
            continue
        times += [seconds for _, _, seconds in cells]
        refused = [(code, verdict.findings[0]) for code, verdict, _ in cells if not verdict]
        rules.update(finding.rule for _, finding in refused)
        counts.update(notebooks=bool(cells), refused=bool(refused))
        for code, finding in refused if options.list else ():
            line = source_lines(code)[finding.line - 1].strip()
            print(f"{path.name[-50:]}: {finding.rule}: {finding.message}\n    {line[:160]}")
    if len(times) < 2:
        parser.error("these folders hold no notebooks with code")
    print(f"cells refused: {rules.total()} of {len(times)} ({rules.total() / len(times):.3%})")
    share = counts["refused"] / counts["notebooks"]
    print(f"notebooks refused: {counts['refused']} of {counts['notebooks']} ({share:.2%})")
    print(f"files that are not notebooks: {counts['unreadable']}")
    print("by rule:", dict(rules.most_common()))
    median, slow = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(
        f"ms per cell: median {median * 1e3:.2f}, 99th percentile {slow * 1e3:.1f}, most {max(times) * 1e3:.0f}"
    )


if __name__ == "__main__":
    main()
