"""The attendant of a sandbox that has the host's folders mounted.

Its thread sleeps until inotify or a cell wakes it, and watches the disks' free space until all is quiet again.
Around a cell that changed nothing, the loop spends one `lstat` for each covered path, and one `poll`.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import selectors
import socket
import threading
import time

from ..attendant import Attendant, Desk, Job
from ..guest.inotify import Inotify
from ..plan import Plan
from ..settings import Settings
from ..text import format_size
from .covers import Covers
from .listed import named
from .lookout import Findings, Lookout, Survey
from .space import Space

_LINGER = 2.0
"""Seconds that the thread stays awake after a cell or a write."""
_GATHER = 0.01
"""Seconds between two looks, so that a flood of events is taken in batches."""
_BLIND_WAIT = 1.0
_MOST_INLINE = 50
_BULK = 16 << 20

log = logging.getLogger(__name__)


class Guard(Attendant):
    name = "guard"

    def __init__(self, settings: Settings, plan: Plan, survey: Survey, workspace: str, desk: Desk) -> None:
        self._desk = desk
        self._workspace = workspace
        writable = [mount.source for mount in plan.mounts if mount.kind == "rw"]
        self._file_limit = settings.max_file_size if writable else None
        self.options = {"max_file_size": self._file_limit} if self._file_limit else None
        self._covers = Covers(plan.mounts)
        self._space = Space(writable, settings.min_free_disk)
        self._events: Inotify | None = None
        with contextlib.suppress(OSError):
            self._events = Inotify()
            self._waiting = select.poll()
            self._waiting.register(self._events.descriptor, select.POLLIN)
        self._lookout = Lookout(survey, self._events)
        self._lock = threading.Lock()
        self._lock.acquire()  # Until the watches are in place.
        self._alarm, self._bell = socket.socketpair()
        self._cells = 0
        self._last_active = time.monotonic()
        self._asleep = self._closed = False
        threading.Thread(target=self._run, name="guard", daemon=True).start()

    def before_cell(self) -> Job | None:
        self._cells += 1
        if self._asleep:
            self._asleep = False
            self._ring()
        is_fine = len(self._covers.paths) <= _MOST_INLINE and not self._covers.lost()
        return None if is_fine and not self._lock.locked() else self._look

    def after_cell(self, news: object) -> Job | None:
        self._cells = max(0, self._cells - 1)
        self._last_active = time.monotonic()
        # In this order: the thread takes the lock before it takes the events.
        if (self._events and self._waiting.poll(0)) or self._lock.locked() or self._lookout.unwatched:
            return self._look_all_over
        return None

    def close(self) -> None:
        self._closed = True
        self._bell.close()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _run(self) -> None:
        try:
            try:
                if self._events:
                    for folder in {os.path.dirname(path) for path in self._covers.paths}:
                        self._events.watch(folder)
                self._lookout.begin()
            finally:
                self._lock.release()
            self._keep_watch()
        except Exception as error:
            log.exception("The workspace's guard failed.")
            self._desk.end(f"The sandbox was ended, because its workspace's guard failed: {error!r}.")
        finally:
            with self._lock:
                self._closed = True
                self._alarm.close()
                self._covers.close()
                if self._events:
                    self._events.close()

    def _keep_watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._alarm, selectors.EVENT_READ)
            if self._events:
                selector.register(self._events.descriptor, selectors.EVENT_READ)
            while not self._closed:
                self._asleep = True  # First, so that a cell that starts now rings.
                was_idle = not self._cells and time.monotonic() > self._last_active + _LINGER
                self._asleep &= was_idle
                is_blind = self._events is None or bool(self._lookout.unwatched)
                wait = self._space.wait if not was_idle else _BLIND_WAIT if is_blind else None
                ready = [key.fileobj for key, _ in selector.select(wait)]
                if self._alarm in ready and not self._alarm.recv(4096):
                    return
                self._look(was_idle=was_idle)
                if ready or self._space.is_falling:
                    self._last_active = time.monotonic()
                    time.sleep(_GATHER)

    def _look_all_over(self) -> None:
        self._look(sweep=True)

    def _look(self, *, sweep: bool = False, was_idle: bool = False) -> None:
        with self._lock:
            if self._closed:
                return
            if lost := self._covers.lost():
                self._desk.record("mask_lost", paths=lost[:20])
                self._desk.end(
                    f"The sandbox was ended, because {named(lost, self._workspace)} was replaced on the host, "
                    "which took away the mount that protected or hid it. Restart the kernel to cover it "
                    "again, or add it to `expose`."
                )
            found = self._lookout.look(sweep=sweep)
            self._report(found)
            if reason := self._space.check(by_others=was_idle and sum(found.written.values()) < _BULK):
                self._desk.end(reason)

    def _report(self, found: Findings) -> None:
        at_limit = [path for path, size in found.written.items() if size == self._file_limit]
        for kind, paths, text in (
            ("protected", found.protected, _PROTECTED),
            ("secret", found.secret, _SECRET),
            ("link", found.links, _LINK),
            ("too large", at_limit, _TOO_LARGE),
        ):
            if paths := [path for path in paths if path not in self._covers.paths]:
                self._desk.record("workspace", kind=kind, paths=paths[:20])
                limit = format_size(self._file_limit or 0)
                self._desk.tell(text.format(paths=named(paths, self._workspace), limit=limit))


_PROTECTED = (
    "New in the workspace, and run or obeyed by tools on the host: {paths}. If you did not make it, check it "
    "before you use Git, a shell, an editor or an agent there. A restart makes it read-only (see `protect`)."
)
_SECRET = (
    "New in the workspace, and not hidden until the next restart: {paths}. The sandbox can read it, and may "
    "have written it (see `hide`)."
)
_LINK = (
    "New in the workspace, and a link to something outside it or protected: {paths}. Opening or saving it on "
    "the host reaches that file. `workspace_mode: copy` keeps such links out."
)
_TOO_LARGE = "Cut short at {limit}, the most that one file may hold (the `max_file_size` setting): {paths}."
