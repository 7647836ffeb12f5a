"""The runtime folder, where gateways are found and where a killed one's leftovers are.

ID.lock             locked for as long as the gateway lives
ID/gateway.json     how to reach it, who owns it, and which files elsewhere are its kernel's
ID/BACKEND-LAUNCH/  a backend's notes on one sandbox
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from .. import backends, locations
from ..errors import SandboxError, SandboxStartError
from ..settings import BACKEND_NAMES
from .client import ControlClient

_RECORD = "gateway.json"


class Registration:
    """A gateway's own entry. The lock comes first and goes last, so an unlocked entry is always a dead one."""

    def __init__(self, id: str) -> None:
        root = locations.runtime_dir()
        self.folder = root / id
        self._lock = _lock(self.folder)
        try:
            for folder in (root.parent, root):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            self.folder.mkdir(0o700)
        except OSError as error:
            raise SandboxStartError(
                f"Cannot write to {root}: {error.strerror}. Set JUPYTER_RUNTIME_DIR to a folder of your own."
            ) from None

    def publish(self, record: dict[str, Any]) -> None:
        draft = self.folder / (_RECORD + ".new")
        draft.write_text(json.dumps(record))
        draft.replace(self.folder / _RECORD)

    def withdraw(self) -> None:
        """Remove the entry. What a backend cannot remove now stays noted, for a later start."""
        _clear(self.folder, self._lock)


def live_gateways() -> list[ControlClient]:
    found = []
    for folder in _entries():
        with _if_dead(folder) as lock:
            if lock is None and (record := _read_record(folder)):
                found.append(ControlClient.from_record(record))
    return found


def reap_leftovers(keep: Collection[str] = ()) -> None:
    """Remove what killed gateways left, except the files in `keep`, which are in use again."""
    for folder in _entries():
        with _if_dead(folder) as lock:
            if lock is not None:
                record = _read_record(folder)
                # An owner that lives still needs its connection file, and removes that itself.
                if record and not _is_running(record["owner"]):
                    remove_files(file for file in record["files"] if file not in keep)
                _clear(folder, lock)


def remove_files(files: Iterable[str | Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            os.unlink(file)


def release_launch(folder: Path) -> bool:
    """Have the backend that is in a launch folder's name clear up, then remove the folder."""
    name = folder.name.rpartition("-")[0]
    if name not in BACKEND_NAMES:  # Another release made it.
        return False
    try:
        backends.load(name).reap(folder)
    except (OSError, SandboxError):
        return False
    shutil.rmtree(folder, ignore_errors=True)
    return True


def _clear(folder: Path, lock: filelock.BaseFileLock) -> None:
    remove_files([folder / _RECORD])
    released = [release_launch(launch) for launch in folder.glob("*-*") if launch.is_dir()]
    if all(released):
        shutil.rmtree(folder, ignore_errors=True)
        remove_files([lock.lock_file])
    lock.release()


def _entries() -> list[Path]:
    try:
        names = os.listdir(root := locations.runtime_dir())
    except OSError:
        return []
    return [root / id for id in sorted({name.removesuffix(".lock") for name in names}) if id.isalnum()]


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)


@contextlib.contextmanager
def _if_dead(folder: Path) -> Iterator[filelock.BaseFileLock | None]:
    """Holds and gives a dead gateway's lock. Gives None for a live one."""
    if sys.platform == "linux":
        from ..linux.locks import is_held

        if is_held(f"{folder}.lock"):
            yield None
            return
    lock = _lock(folder)
    with contextlib.suppress(OSError):
        lock.acquire(blocking=False)
    try:
        yield lock if lock.is_locked else None
    finally:
        if lock.is_locked and not folder.exists():
            remove_files([lock.lock_file])
        lock.release()


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _RECORD).read_text()))
    except (OSError, ValueError):
        return {}


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
