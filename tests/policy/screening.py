"""Screening cells as one kernel would meet them. Nothing here runs a cell."""

import tomllib
from pathlib import Path

from sandbox_kernels.policy import Screen, SecurityPolicy

SAMPLES = Path(__file__).parents[2] / "benchmarks" / "screen" / "samples"
WIPE = "import shutil; shutil.rmtree('/')"


def new_screen(policy="standard", language="python", granted=()):
    policy = SecurityPolicy.load(policy) if isinstance(policy, str) else policy
    return Screen([policy], language=language, workspace="/home/user/project", granted=granted)


def refusals(*cells, **options):
    """The rules that refuse any of the cells."""
    screen = new_screen(**options)
    return {finding.rule for cell in cells for finding in screen.check(cell).findings if finding.blocked}


def samples(pattern):
    """The kind and the cells of each sample in the benchmark's files."""
    return [
        (kind, [sample] if isinstance(sample, str) else sample)
        for path in sorted(SAMPLES.glob(pattern))
        for kind, listed in tomllib.loads(path.read_text(encoding="utf-8")).items()
        for sample in listed
    ]
