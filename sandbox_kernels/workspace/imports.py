"""Reading, without running anything, where a site-packages folder sends imports."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator

from .links import names_in, read_text

_SETUPTOOLS_TABLE = re.compile(r"^(?:MAPPING|NAMESPACES)\b[^=\n]*= *(\{.*\})$", re.MULTILINE)
_EDITABLES_CALL = re.compile(r"^F\.map_module(\(.*\))$", re.MULTILINE)


def path_entries(site: str) -> Iterator[str]:
    """What the `.pth` files add to the import path, whether it exists or not."""
    for name in names_in(site):
        if name.endswith(".pth") and not name.startswith("."):
            for line in _source(site, name).removeprefix("\ufeff").splitlines():
                if line.strip() and not line.startswith(("#", "import ", "import\t")):
                    yield os.path.normpath(os.path.join(site, line.rstrip()))


def redirected(site: str) -> Iterator[str]:
    """Packages and modules that an editable install's finder, or a link, takes from elsewhere."""
    for name in names_in(site):
        if name.startswith("__editable__") and name.endswith("_finder.py"):
            for path in _literal_paths(_SETUPTOOLS_TABLE, _source(site, name)):
                yield path + ".py" if not os.path.isdir(path) and os.path.isfile(path + ".py") else path
        elif name.startswith("_editable_impl_") and name.endswith(".py"):
            for path in _literal_paths(_EDITABLES_CALL, _source(site, name)):
                yield path.removesuffix(os.sep + "__init__.py")
        elif os.path.islink(path := os.path.join(site, name)):
            yield path


def link_tree(entry: str) -> Iterator[str]:
    """The links of setuptools' strict editable mode, which has one for each file of a project."""
    if os.path.basename(entry).startswith("__editable__."):
        for folder, _, names in os.walk(entry):
            yield from filter(os.path.islink, (os.path.join(folder, name) for name in names))


def _source(site: str, name: str) -> str:
    return read_text(os.path.realpath(os.path.join(site, name)))


def _literal_paths(pattern: re.Pattern[str], source: str) -> Iterator[str]:
    for literal in pattern.findall(source):
        try:
            tree = ast.parse(literal, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        for node in ast.walk(tree):
            value = node.value if isinstance(node, ast.Constant) else None
            if isinstance(value, str) and os.path.isabs(value) and "\0" not in value:
                yield os.path.normpath(value)
