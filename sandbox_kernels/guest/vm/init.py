"""Process 1 of a microVM: starts the agent, shows the host a pulse, and ends the machine with the agent."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import time

from . import limits, syscalls, view, wire

_NOBODY = 65534
"""The group that a share shows for a file of any of the host's groups but the caller's first."""

_CONSOLE_BUDGET = 4000
"""The last so many bytes of the agent's stderr go to the console at each beat. A serial port is slow."""


def main() -> None:
    try:
        with open(f"{view.BOOT}/orders.json", encoding="utf-8") as file:
            _run(wire.Orders(**json.load(file)))
    except Exception as error:
        print(f"The guest's init failed: {error!r} {getattr(error, 'filename', None) or ''}", flush=True)
    with contextlib.suppress(ImportError, OSError):
        import termios

        termios.tcdrain(1)
        with open("/proc/sys/kernel/printk", "w") as level:
            level.write("0")  # Or the console's last words would be about the reset.
    syscalls.reset()


def _run(orders: wire.Orders) -> None:
    view.build(orders)
    limits.lift_defaults()
    cgroup = limits.Cgroup(orders.cgroup)
    syscalls.set_hostname("sandbox")
    syscalls.raise_loopback()
    pulse, link = (_dial(orders, purpose) for purpose in (wire.PULSE, wire.LINK))
    init = _Init(pulse, cgroup)
    init.beat()
    agent = os.fork()
    if not agent:
        _become_agent(orders, cgroup, link, init.agent_stderr)
    os.close(link)
    init.supervise(agent)


def _dial(orders: wire.Orders, purpose: bytes) -> int:
    descriptor = syscalls.dial_host(orders.port)
    os.write(descriptor, bytes.fromhex(orders.token) + purpose)
    return descriptor


def _become_agent(orders: wire.Orders, cgroup: limits.Cgroup, link: int, stderr: int) -> None:
    try:
        for target, source in enumerate((link, link, stderr)):
            os.dup2(source, target)
        os.fchown(stderr, orders.uid, orders.gid)  # So that /dev/stderr can be opened.
        os.setsid()
        cgroup.join()
        syscalls.forgo_privileges(bytes.fromhex(orders.seccomp))
        # The guest checks permissions before the host does. This leaves a group's files to the host.
        os.setgroups([_NOBODY])
        os.setgid(orders.gid)
        os.setuid(orders.uid)
        os.chdir("/")
        os.execve(sys.executable, [sys.executable, "-c", orders.code], orders.env)
    except Exception as error:
        print(f"The guest could not start {sys.executable}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


class _Init:
    def __init__(self, pulse: int, cgroup: limits.Cgroup) -> None:
        self._pulse = pulse
        self._cgroup = cgroup
        self._stderr, self.agent_stderr = os.pipe()
        self._unsaid = b""
        self._deaths, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)

    def supervise(self, agent: int) -> None:
        os.nice(-20)
        next_beat = time.monotonic() + wire.BEAT
        while (status := self._reap(agent)) is None:
            self._listen(max(0, next_beat - time.monotonic()))
            if time.monotonic() >= next_beat:
                self.beat()
                next_beat = time.monotonic() + wire.BEAT
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        self._listen(0)
        self.beat()  # First, since the host may not wait for the rest.
        os.sync()  # What was written to a share through mmap is still only in the guest.
        self.beat(status)

    def beat(self, status: int | None = None) -> None:
        """Report, and take the host's time: the guest's clock stands still while a laptop sleeps."""
        os.write(1, self._unsaid)
        self._unsaid = b""
        events = self._cgroup.count("memory.events", "oom_kill"), self._cgroup.count("pids.events", "max")
        sent = time.monotonic()
        os.write(self._pulse, wire.REPORT.pack(status is not None, status or 0, *events))
        answer = os.read(self._pulse, wire.CLOCK.size)
        if not answer:
            raise ConnectionError("the host has hung up")
        delay = time.monotonic() - sent
        (now,) = wire.CLOCK.unpack(answer)
        if abs(now - time.time()) > delay + 0.05:
            time.clock_settime(time.CLOCK_REALTIME, now)

    def _listen(self, timeout: float) -> None:
        for descriptor in select.select([self._stderr, self._deaths], [], [], timeout)[0]:
            data = os.read(descriptor, 1 << 16)
            if descriptor == self._stderr:
                self._unsaid = (self._unsaid + data)[-_CONSOLE_BUDGET:]

    def _reap(self, agent: int) -> int | None:
        """Collect orphans. Returns the agent's status once it has one."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == agent:
                return os.waitstatus_to_exitcode(status)
            if not pid:
                return None
