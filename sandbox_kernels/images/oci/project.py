"""A build context that adds a project's Python dependencies to an image.

Only the files that list them go to the engine: not the project's code, data or secrets.
"""

from __future__ import annotations

import os
import re
import shutil
import tomllib
from pathlib import Path

from ... import locations
from ...errors import SettingsError
from ...text import decode_file, format_size, one_line
from .recipes import PREFIX

_LISTS = ("uv.lock", "pylock.toml", "poetry.lock", "requirements.txt", "pyproject.toml")
"""The most exact first. dockers/project/install.sh has a case for each."""

_LARGEST = 16 << 20
_INCLUDE = re.compile(r"\s*(?:-[rc]\s*|--(?:requirement|constraint)[\s=]+)(\S+)")
_OWN_CODE = re.compile(r"\s*(?:(?:-e|--editable)[\s=]*)?\./?(?:\[[^\]]*\])?\s*(?:#.*)?")


def default_tag(project: Path) -> str:
    folder = project if project.is_dir() else project.parent
    name = re.sub(r"[^a-z0-9]+", "-", folder.name.lower())[:60].strip("-")
    return f"{PREFIX}python-{name or 'project'}"


def prepare(project: Path, context: Path) -> str:
    """Fill the empty folder `context` from a project's folder, or from one list. Gives the list's name."""
    chosen = _choose(project)
    recipe = locations.shipped("dockers") / "project"
    shutil.copyfile(recipe / "project.Dockerfile", context / "Dockerfile")
    shutil.copyfile(recipe / "install.sh", context / "install.sh")
    (into := context / "project").mkdir()
    if chosen.suffix in (".lock", ".toml"):
        wanted = {chosen.name, "pyproject.toml"} if chosen.suffix == ".lock" else {chosen.name}
        for name in wanted:
            (into / name).write_text(_toml(chosen.parent / name), "utf-8")
    else:
        _copy_requirements(chosen, chosen.parent, into)
    return chosen.name


def _choose(project: Path) -> Path:
    if not project.is_dir():
        if project.name in _LISTS or project.suffix in (".txt", ".in"):
            return project
        raise SettingsError(f"Cannot read dependencies from {project}. Give one of: {', '.join(_LISTS)}.")
    for name in _LISTS:
        if os.path.lexists(project / name):
            return project / name
    raise SettingsError(f"{project} lists no dependencies: it has none of {', '.join(_LISTS)}.")


def _read(file: Path, root: Path) -> str:
    """A sandbox may have written the project, so nothing outside it is read."""
    shown = one_line(str(file), 1000)
    try:
        if not file.resolve().is_relative_to(root.resolve()):
            raise SettingsError(f"{shown} leads out of the project. Put a copy of it in {root}.")
        if not file.is_file():
            raise SettingsError(f"{shown} is missing, or is not a plain file.")
        if file.stat().st_size > _LARGEST:
            raise SettingsError(f"{shown} is larger than {format_size(_LARGEST)}.")
        return decode_file(file.read_bytes())
    except (OSError, RuntimeError, ValueError) as error:
        raise SettingsError(f"Cannot read {shown}: {one_line(str(error))}") from None


def _toml(file: Path) -> str:
    text = _read(file, file.parent)
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file} is not valid TOML: {one_line(str(error))}") from None
    return text


def _copy_requirements(first: Path, root: Path, into: Path) -> None:
    """With the files that it includes, and without the project itself, which the workspace will show."""
    waiting = [first]
    while waiting:
        file = Path(os.path.normpath(waiting.pop()))
        lines = [line for line in _read(file, root).splitlines() if not _OWN_CODE.fullmatch(line)]
        if not file.is_relative_to(root):
            raise SettingsError(f"{one_line(str(file))} is outside the project. Put a copy of it in {root}.")
        if not (copy := into / file.relative_to(root)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text("\n".join(lines) + "\n", "utf-8")
            included = [found[1] for line in lines if (found := _INCLUDE.match(line))]
            waiting += [file.parent / name for name in included if "://" not in name]
