"""How the agent gets into a sandbox: as source over the link, so that no image or mount has to hold it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

BOOT = """\
import os, sys
if sys.version_info < (3, 9):
    sys.exit("The sandbox needs Python 3.9 or later, and has " + sys.version.split()[0] + ".")
def read(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit("The link to the host is closed.")
    return data
exec(read(int(read(10))))
"""
"""What a backend runs with `python -c`. It reads exactly `payload`, and leaves the rest of the link alone."""

_FOLDERS = ("bridge", "guest", "guest/services")


def start_options(preload: Sequence[str], host_environment: bool) -> dict[str, object]:
    """The part of the agent's `config` that makes a start quicker."""
    here = Path(__file__).parent
    return {
        "import_folder": str(here.parent.parent) if host_environment else None,
        "preload": [(here / "preload.py").read_text("utf-8"), ",".join(preload)] if preload else None,
    }


def payload(config: Mapping[str, object]) -> bytes:
    """The first bytes on the link: a program that runs `agent.main` with `config`."""
    package = Path(__file__).parent.parent
    sources = {
        f"sandbox_kernels.{folder.replace('/', '.')}.{file.stem}": file.read_text("utf-8")
        for folder in _FOLDERS
        for file in sorted(package.glob(f"{folder}/*.py"))
    }
    loader = (package / "guest" / "loader.py").read_text("utf-8")
    program = f"{loader}\nrun({sources!a}, {json.dumps(config)!a})\n".encode()
    return b"%010d" % len(program) + program
