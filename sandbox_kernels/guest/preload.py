"""Importing modules ahead of a Python kernel, and then running that kernel in the same process.

A kernel that is not forked gets this file's text with `python -c`, so it imports nothing of this package.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys


def load(modules: list[str]) -> None:
    """Exits if one cannot be imported. Two libraries look for a kernel as they are imported, too early here."""
    sys.path[:] = [entry for entry in sys.path if entry]
    if not os.environ.get("MPLBACKEND"):
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            sys.exit(f"Cannot import `{name}`, which the `preload` setting names: {error!r}")
    if "pandas" in sys.modules:
        sys.modules["pandas"].set_option("display.max_columns", 20)


def run(argv: list[str]) -> None:
    """As `python -m`, followed by `argv`."""
    sys.argv = argv
    sys.path.insert(0, os.getcwd())
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    load(sys.argv[1].split(","))
    run(sys.argv[2:])
