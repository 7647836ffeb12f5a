"""The start of the payload: makes the agent's modules importable from memory, and runs it."""

from __future__ import annotations

import importlib
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "sandbox_kernels":
            return None
        return ModuleSpec(name, self, is_package=name not in self._sources)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source = self._sources.get(name) or self._sources.get(f"{name}.__init__", "")
        exec(compile(source, name, "exec"), vars(module))


def run(sources: dict[str, str], config: str) -> None:
    # The link moves to descriptors that no child inherits, and that no stray `print` can reach.
    link = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if entry]
    sys.meta_path.insert(0, _Finder(sources))
    status = importlib.import_module("sandbox_kernels.guest.agent").main(json.loads(config), link)
    sys.stderr.flush()
    os._exit(status)
