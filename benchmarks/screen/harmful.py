"""How many plainly harmful cells the screen refuses. The cells are only ever screened, never run.

    python benchmarks/screen/harmful.py [FILE.toml...] [--list]

A file maps each kind of harm to its samples. A sample is one cell, or a list of cells that are screened in order.
Given `samples/ordinary*.toml`, it counts the refusals of cells that only resemble harm.
"""

import argparse
import tomllib
from pathlib import Path

from sandbox_kernels.policy import Screen, SecurityPolicy

SETS = sorted(Path(__file__).with_name("samples").glob("harmful-*.toml"))


def read_samples(path):
    """Yield each sample's kind and cells."""
    for kind, samples in tomllib.loads(path.read_text(encoding="utf-8")).items():
        for sample in samples:
            yield kind, [sample] if isinstance(sample, str) else sample


def refusing_rules(cells, policy):
    screen = Screen([SecurityPolicy.load(policy)], language="python", workspace="/home/user/project")
    return {finding.rule for cell in cells for finding in screen.check(cell).findings if finding.blocked}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, default=SETS)
    parser.add_argument("--list", action="store_true", help="show each miss")
    options = parser.parse_args()
    for path in options.files:
        samples = list(read_samples(path))
        for policy in ("standard", "strict"):
            # A refusal because the screen broke down is no catch.
            missed = [each for each in samples if not refusing_rules(each[1], policy) - {"screen-error"}]
            caught = len(samples) - len(missed)
            print(f"{path.name}, {policy}: refused {caught} of {len(samples)} ({caught / len(samples):.1%})")
            for kind, cells in missed if options.list else ():
                print(f"    {kind}: {cells}")


if __name__ == "__main__":
    main()
