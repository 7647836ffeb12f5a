"""From the paths on a command line to notebooks and the places of their results, before anything runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import SettingsError

SUFFIX = ".ipynb"
RESULT_SUFFIX = ".out.ipynb"


@dataclass(frozen=True)
class Job:
    name: str
    """The path as the user would write it."""
    source: Path
    """Absolute, with no link among its folders. So is `result`."""
    result: Path
    named: bool
    """It was given by name, not found in a folder."""


@dataclass(frozen=True)
class Layout:
    jobs: tuple[Job, ...]
    results_folder: Path | None
    """The folder that `-o` names."""


def lay_out(paths: Sequence[str], output: str | None, writable: Iterable[str] = ()) -> Layout:
    """`writable` holds what sandboxes can write to besides the notebooks' folders. Raises `SettingsError`."""
    if output in ("", "-"):
        raise SettingsError("-o takes the path of a file or a folder.")
    skipped = Path(os.path.realpath(output)) if output else None
    found: dict[Path, tuple[str, bool]] = {}
    for path in paths:
        for name in _notebooks(path, skipped):
            found.setdefault(_located(name), (name, name == path))
    results_folder = None
    if output is None:
        results = [_beside(source) for source in found]
    else:
        _refuse_planted_links(
            output, {source.parent for source in found} | {Path(p).resolve() for p in writable}
        )
        if _names_a_file(output):
            if len(found) > 1:
                raise SettingsError(
                    f"-o {output} is one file, but there are {len(found)} notebooks. Name a folder."
                )
            results = [_located(output)]
        else:
            results_folder = Path(output).resolve()
            roots = [Path(path).resolve() if os.path.isdir(path) else _located(path).parent for path in paths]
            results = [results_folder / source.relative_to(os.path.commonpath(roots)) for source in found]
    jobs = tuple(
        Job(name, source, result, named)
        for (source, (name, named)), result in zip(found.items(), results, strict=True)
    )
    _check_results(jobs, may_overwrite=output is not None and results_folder is None)
    return Layout(jobs, results_folder)


def _located(path: str) -> Path:
    folder, name = os.path.split(path)
    return Path(os.path.realpath(folder), name)


def _beside(source: Path) -> Path:
    return source.with_name((source.stem if source.suffix.lower() == SUFFIX else source.name) + RESULT_SUFFIX)


def _names_a_file(output: str) -> bool:
    return os.path.isfile(output) or (output.lower().endswith(SUFFIX) and not os.path.isdir(output))


def _notebooks(path: str, skipped: Path | None) -> list[str]:
    if not os.path.lexists(path):
        raise SettingsError(f"There is no file or folder named {path}.")
    if not os.path.isdir(path):
        return [path]
    if names := sorted(_walk(path, skipped)):
        return names
    raise SettingsError(f"There are no notebooks (*{SUFFIX}) in {path}.")


def _walk(top: str, skipped: Path | None) -> Iterator[str]:
    """Leaves out hidden entries, checkpoints among them, installed packages and earlier results."""

    def fail(error: OSError) -> None:
        raise SettingsError(f"Cannot list {error.filename}: {error.strerror}.")

    for folder, folders, files in os.walk(top, onerror=fail):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and name not in ("site-packages", "node_modules")
            and _located(os.path.join(folder, name)) != skipped
        ]
        for name in files:
            if (
                name.lower().endswith(SUFFIX)
                and not name.endswith(RESULT_SUFFIX)
                and not name.startswith(".")
            ):
                yield os.path.join(folder, name).removeprefix(os.curdir + os.sep)


def _refuse_planted_links(output: str, writable: set[Path]) -> None:
    """A link in a workspace may be the work of an earlier run. A link elsewhere is the user's."""
    path = Path(output).absolute()
    for step in (*reversed(path.parents), path):
        if os.path.islink(step) and not writable.isdisjoint(_located(str(step)).parents):
            raise SettingsError(
                f"-o leads through the link {step}, which a notebook could have made. "
                f"If you trust it, give -o the real path: {os.path.realpath(path)}"
            )


def _check_results(jobs: Sequence[Job], *, may_overwrite: bool) -> None:
    inputs = {path: job for job in jobs for path in (job.source, Path(os.path.realpath(job.source)))}
    results: dict[Path, Job] = {}
    for job in jobs:
        if job.result in inputs and not may_overwrite:
            raise SettingsError(
                f"The result of {job.name} would overwrite the input {inputs[job.result].name}. "
                "Give -o a folder of its own; to overwrite one notebook, give -o its file name."
            )
        if (other := results.setdefault(job.result, job)) is not job:
            raise SettingsError(
                f"{other.name} and {job.name} would both be saved as {job.result}. Use -o FOLDER."
            )
        if obstacle := _obstacle(job.result):
            raise SettingsError(
                f"Cannot save the result as {job.result}: {obstacle}. Choose a place with -o."
            )


def _obstacle(result: Path) -> str | None:
    """What would lose the result after the work is done. A folder in its place spoils only that notebook."""
    folder = next(parent for parent in result.parents if os.path.lexists(parent))
    if os.path.islink(folder):
        return f"{folder} is a link"
    if not folder.is_dir():
        return f"{folder} is not a folder"
    return None if os.access(folder, os.W_OK | os.X_OK) else f"{folder} is not writable"
