"""The start of the payload: makes the agent's modules importable from memory, and runs it."""

from __future__ import annotations

import importlib
import json
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType


class _Finder:
    serves_the_agent = True

    def __init__(self, sources: dict[str, str], folder: str | None) -> None:
        self._sources = sources
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "sandbox_kernels":
            return None
        return ModuleSpec(name, self, is_package=name not in self._sources)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source = self._sources.get(name) or self._sources.get(f"{name}.__init__", "")
        exec(self._compiled(name) or compile(source, name, "exec"), vars(module))

    def _compiled(self, name: str) -> CodeType | None:
        """In the host's environment, the package's own folder is usually in view, with its bytecode."""
        if self._folder is None or name not in self._sources:
            return None
        try:
            return SourceFileLoader(name, os.path.join(self._folder, *name.split(".")) + ".py").get_code(name)
        except OSError:
            return None


def run(sources: dict[str, str], config: str) -> None:
    # The link moves to descriptors that no child inherits, and that no stray `print` can reach.
    link = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.path[:] = [entry for entry in sys.path if entry]
    given = json.loads(config)
    sys.meta_path.insert(0, _Finder(sources, given.get("import_folder")))
    if "template" in given:
        status = importlib.import_module("sandbox_kernels.guest.template").main(given, link)
    else:
        status = importlib.import_module("sandbox_kernels.guest.agent").main(given, link)
    sys.stderr.flush()
    os._exit(status)
