"""A microVM for each kernel: QEMU's `microvm` machine, with no network device and the bridge over vsock.

A machine that shows no file of the host is built to be saved. Its RAM is a private mapping of a file, which no
vhost-user device can use, so its bridge runs over virtio-serial.
"""

from __future__ import annotations

import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from .. import locations
from ..errors import SandboxError, SandboxStartError
from ..guest.vm import wire
from ..images.vm import boot_files, cpio, programs
from ..linux import cgroups, seccomp
from ..linux.launcher import memory_file
from ..linux.limiter import Limiter
from ..plan import Mount, Plan
from .base import Backend, Instance, Launch
from .vm import accelerators, initramfs, memory, qmp, saving, shares, vsock
from .vm.machine import Machine
from .vm.monitor import Monitor
from .vm.ports import Ports
from .vm.processes import Processes
from .vm.scratch import scratch_disk
from .vm.shape import MIB, Shape

_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet loglevel=3 reboot=t panic=-1 oops=panic noreplace-smp no_timer_check"
    " rcupdate.rcu_expedited=1"
)
# Each feature left out is slower to emulate than to do without: `rep movsb`, above all, goes byte by byte.
_EMULATED_CPU = (
    "max,la57=off,erms=off,fsrm=off,smap=off,smep=off,pku=off,pks=off,umip=off,mpx=off,xsaveopt=off"
)
# An emulator does not speculate, and reuses its translation of a library that is mapped at the same address.
_EMULATED_ARGUMENTS = (
    " mitigations=off norandmaps randomize_kstack_offset=off init_on_alloc=0 cryptomgr.notests preempt=none"
)
_FIXED_OPTIONS = (
    *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
    *("-machine", "microvm,memory-backend=ram,pcie=off,usb=off,rtc=on,x-option-roms=on"),
    *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
    *("-global", "virtio-mmio.force-legacy=false"),
    *("-serial", "chardev:console", "-device", "virtio-rng-device"),
)
# The command that saves the devices without the RAM was made for Xen, and writes a migration without these parts.
_SAVABLE_OPTIONS = (
    *("-global", "migration.send-configuration=off", "-machine", "suppress-vmdesc=on"),
    *("-device", "virtio-serial-device,max_ports=3", "-mon", "chardev=qmp,mode=control"),
)
# Before 8.2, QEMU opens a memory file for writing even to map it privately, and could then change a snapshot that
# others use. So a shell opens it read-only as descriptor 0, and the filter has that one call of QEMU's return 0.
_MEMORY = "/guest/memory"
_WITH_MEMORY_AS_STDIN = ("/bin/sh", "-c", f'exec "$@" <{_MEMORY}', "sh")
_OPEN_GIVES_STDIN = seccomp.Rule("openat", 0, (seccomp.Condition(2, "SCMP_CMP_EQ", os.O_RDWR),))


class _Command:
    """QEMU's command line. It is given open descriptors and read-only files, and can reach nothing else."""

    def __init__(self, program: str, stack: ExitStack) -> None:
        self.argv = [program, *_FIXED_OPTIONS]
        self.mounts: list[Mount] = []
        self.fds: list[int] = []
        self.devices: tuple[str, ...] = ()
        self.stack = stack
        """Holds what QEMU inherits, until it has."""

    def add(self, option: str, value: str) -> None:
        self.argv += [option, value]

    def inherit(self, descriptor: int) -> int:
        self.fds.append(descriptor)
        return descriptor

    def show(self, name: str, file: Path) -> str:
        """A path under which QEMU can read the file, with none of the commas that its options split on."""
        self.mounts.append(Mount("ro", f"/guest/{name}", str(file)))
        return f"/guest/{name}"

    def add_processor(self, accel: str, vcpus: int, ram: int) -> None:
        if accel == "kvm":
            self.devices = (accelerators.KVM_DEVICE,)
            # Without nested virtualisation and performance counters, the guest meets much less of KVM.
            self.argv += ["-accel", "kvm", "-cpu", "host,vmx=off,svm=off,pmu=off"]
        else:
            self.argv += ["-accel", "tcg,tb-size=128", "-cpu", f"{_EMULATED_CPU},svm=off"]
        self.add("-smp", str(vcpus))
        self.add("-m", f"{ram // MIB}M")

    def add_shared_memory_and_console(self, ram: int) -> None:
        """Helpers can map this memory. The console is on standard input and output."""
        self.add("-object", f"memory-backend-memfd,id=ram,size={ram},share=on")
        self.add("-device", "virtio-balloon-device,free-page-reporting=on")
        self.add("-chardev", "stdio,id=console,signal=off")

    def add_boot(self, accel: str, plan: Plan, archive: bytes) -> None:
        self.add("-kernel", self.show("kernel", initramfs.boot_file(plan, boot_files.KERNEL)))
        ramdisk = memory_file(cpio.whole_pages(archive))
        self.stack.callback(os.close, ramdisk)
        self.add("-initrd", f"/proc/self/fd/{self.inherit(ramdisk)}")
        self.add(
            "-append", _KERNEL_ARGUMENTS + ("" if accel == "kvm" else _EMULATED_ARGUMENTS + _emulated_clock())
        )

    def add_scratch(self, disk: int) -> None:
        self.add("-add-fd", f"fd={self.inherit(disk)},set=1")
        self.add_disk("scratch", "/dev/fdset/1", read_only=False)

    def add_socket(self, name: str) -> socket.socket:
        """Gives the host's end."""
        ours, theirs = socket.socketpair()
        self.add("-chardev", f"socket,id={name},fd={self.inherit(self.stack.enter_context(theirs).fileno())}")
        return ours

    def add_disk(self, name: str, file: str, *, read_only: bool) -> None:
        mode = "read-only=on" if read_only else "discard=unmap,cache.no-flush=on"
        self.add("-blockdev", f"driver=file,node-name={name},filename={file},locking=off,{mode}")
        self.add("-device", f"virtio-blk-device,drive={name},serial={name},werror=report,rerror=report")

    def add_helper(self, name: str, connection: socket.socket, device: str) -> None:
        descriptor = self.inherit(self.stack.enter_context(connection).fileno())
        self.add("-chardev", f"socket,id={name},fd={descriptor}")
        self.add("-device", f"{device},chardev={name}")


def _emulated_clock() -> str:
    """An emulated guest reads the host's cycle counter, but fails to time it on a busy host."""
    found = re.search(r"^bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f" tsc=reliable tsc_early_khz={round(float(found[1]) * 500)}" if found else ""


def _add_vsock(command: _Command, kind: str, launch: Launch, processes: Processes) -> vsock.Door:
    if kind == "vhost":
        device, cid = command.stack.enter_context(vsock.vhost_device())
        command.add("-device", f"vhost-vsock-device,guest-cid={cid},vhostfd={command.inherit(device)}")
        return vsock.vhost_door(cid)
    program = programs.find(
        "vhost-device-vsock",
        'that package, or the crate: `cargo install --locked vhost-device-vsock --root "$VIRTUAL_ENV"`. '
        f"It is not needed where you can open {vsock.VHOST_DEVICE} and `vsock` is `auto`",
    )
    folder = launch.folder.resolve() / "vsock"
    folder.mkdir()
    processes.start(
        [program, f"--guest-cid={vsock.UNIX_CID}", "--socket=/run/vmm", f"--uds-path=/run/{vsock.UNIX_NAME}"],
        [Mount("rw", "/run", str(folder))],
    )
    command.add_helper("vsock", _dial_when_ready(folder, launch, processes), "vhost-user-vsock-device")
    return vsock.unix_door(folder)


def _dial_when_ready(folder: Path, launch: Launch, processes: Processes) -> socket.socket:
    """The vsock daemon takes no listening socket from its parent, and gives no sign when it has made one."""
    while not processes.any_ended.wait(0.005):
        if launch.cancelled.is_set() or time.monotonic() > launch.deadline:
            raise SandboxStartError("The microVM did not start in time. The setting is `start_timeout`.")
        try:
            return vsock.dial_in(folder, "vmm")
        except (FileNotFoundError, ConnectionRefusedError):
            continue
    raise SandboxStartError(f"The microVM could not start. {processes.last_words()}")


def _program() -> str:
    return programs.find("qemu-system-x86_64", "the package qemu-system-x86")


def _root_disk(plan: Plan, launch: Launch) -> tuple[Path, Mapping[str, str]]:
    """With the variables that the image sets."""
    from ..images.vm.root_disk import root_disk

    assert plan.image is not None
    return root_disk(plan.image, launch.progress, launch.deadline, launch.cancelled)


def _start(plan: Plan, launch: Launch, held: ExitStack, inherited: ExitStack) -> Machine:
    options = dict(plan.options)
    accel = options.get("accel", "kvm")
    patience = accelerators.check(accel, launch.deadline, plan.limits.cpus)
    transport = options.get("vsock", "auto")
    if transport == "auto":
        transport = "vhost" if vsock.has_vhost() else "unix"
    shape = Shape(plan.limits)

    command = _Command(_program(), inherited)
    command.add_processor(accel, shape.vcpus, shape.ram)
    command.add_shared_memory_and_console(shape.ram)
    initramfs.boot_file(plan, boot_files.KERNEL)  # Before an image is pulled in vain.
    image_env: Mapping[str, str] = {}
    if plan.image is not None:
        image, image_env = _root_disk(plan, launch)
        command.add_disk("image", command.show("image", image), read_only=True)
    command.add_scratch(inherited.enter_context(scratch_disk(plan.limits.disk)))

    processes = Processes(Limiter(shape.host_limits(), launch.id, launch.folder), plan.account)
    held.callback(processes.destroy)
    for tag in shares.tags(plan):
        connection = shares.serve(tag, plan.mounts, launch.folder, processes)
        command.add_helper(tag, connection, f"vhost-user-fs-device,tag={tag}")
    door = held.enter_context(closing(_add_vsock(command, transport, launch, processes)))
    command.add_boot(accel, plan, initramfs.build(plan, shape, door, image_env))

    console, theirs = socket.socketpair()
    held.enter_context(console)
    with theirs:
        processes.start(
            command.argv, command.mounts, fds=command.fds, stdio=theirs.fileno(), devices=command.devices
        )
    isolation = f"{accelerators.ISOLATION[accel].format(vmm='QEMU')}, over {vsock.NAMES[transport]}"
    return Machine(isolation, shape, launch, processes, Monitor(console, door, patience), held.pop_all())


class _Control:
    def __init__(self, connection: socket.socket, devices: int) -> None:
        self._qmp = qmp.Qmp(connection)
        self._file = f"/proc/self/fd/{devices}"

    @contextmanager
    def stopped(self) -> Iterator[None]:
        try:
            self._qmp.call("stop")
            self._qmp.call("xen-save-devices-state", filename=self._file, live=False)
            yield
        finally:
            with suppress(SandboxError):  # It then counts as hung.
                self._qmp.call("cont")

    def mapping(self) -> tuple[int, str]:
        return self._qmp.pid, _MEMORY

    def load(self, state: bytes, ours: socket.socket, theirs: int) -> None:
        """Feed it the devices' state as a migration, through a pair of sockets."""
        self._qmp.call("migrate-incoming", uri=f"fd:{theirs}")
        with ours, suppress(OSError):
            ours.settimeout(qmp.SECONDS)
            ours.sendall(state)
        self._qmp.await_event("RESUME")


def _start_savable(
    plan: Plan, launch: Launch, held: ExitStack, inherited: ExitStack, saved: Path | None
) -> Machine:
    accel = dict(plan.options).get("accel", "kvm")
    patience = accelerators.check(accel, launch.deadline, plan.limits.cpus)
    shape = Shape(plan.limits)
    command = _Command(_program(), inherited)
    command.argv += _SAVABLE_OPTIONS
    ends = {
        wire.PULSE: held.enter_context(command.add_socket("port1")),
        wire.LINK: command.add_socket("port2"),
    }
    for number in (1, 2):
        command.add("-device", f"virtserialport,nr={number},chardev=port{number}")
    marker = secrets.token_bytes(wire.MARKER_SIZE)
    door = held.enter_context(closing(Ports(ends, marker if saved else None)))
    if saved is None:
        initramfs.boot_file(plan, boot_files.KERNEL)  # Before an image is pulled in vain.
        facts, ram = {"vcpus": shape.vcpus, "ram": shape.ram}, memory.blank(shape.ram)
        image, image_env = _root_disk(plan, launch)
        command.add_boot(accel, plan, initramfs.build(plan, shape, door, image_env))
    else:
        facts, ram, image = saving.facts_in(saved), saved / saving.MEMORY, saved / saving.IMAGE
        ours, theirs = socket.socketpair()
        incoming = held.enter_context(ours), command.inherit(inherited.enter_context(theirs).fileno())
        command.add("-incoming", "defer")
    command.add_processor(accel, facts["vcpus"], facts["ram"])
    command.add(
        "-object",
        f"memory-backend-file,id=ram,size={facts['ram']},mem-path={command.show('memory', ram)},share=off",
    )
    command.add_disk("image", command.show("image", image), read_only=True)
    scratch = held.enter_context(scratch_disk(plan.limits.disk, saved and saved / saving.SCRATCH))
    command.add_scratch(scratch)
    held.callback(os.close, devices := command.inherit(memory_file(b"")))
    base, root = (held.enter_context(open(file, "rb")).fileno() for file in (ram, image))  # noqa: SIM115
    console = held.enter_context(command.add_socket("console"))
    control = _Control(held.enter_context(command.add_socket("qmp")), devices)

    processes = Processes(Limiter(shape.host_limits(), launch.id, launch.folder), plan.account)
    held.callback(processes.destroy)
    processes.start(
        command.argv,
        command.mounts,
        through=_WITH_MEMORY_AS_STDIN,
        fds=command.fds,
        devices=command.devices,
        syscalls=(*seccomp.RULES, _OPEN_GIVES_STDIN),
    )
    inherited.close()
    if saved is not None:
        try:
            control.load((saved / saving.DEVICES).read_bytes(), *incoming)
        except SandboxError as error:
            processes.destroy()
            raise SandboxStartError(
                f"The microVM could not be restored. {error} {processes.last_words()}"
            ) from None
        ends[wire.PULSE].sendall(
            wire.WORD.pack(wire.RENEW, time.time(), secrets.token_bytes(wire.SEED_SIZE), marker)
        )
    isolation = f"{accelerators.ISOLATION[accel].format(vmm='QEMU')}, over virtio-serial"
    machine = saving.SavableMachine(
        isolation,
        shape,
        launch,
        processes,
        Monitor(console, door, None if saved else patience),
        held.pop_all(),
    )
    machine.vmm, machine.parts = control, saving.Parts(base, devices, scratch, root, facts)
    return machine


class _Qemu:
    name = "qemu"
    runs_host_environment = True

    def fetch(self, image: str | None, progress: Callable[[str], None]) -> None:
        """Get an image and make its disk now, so that the first start does not have to."""
        if image is None:
            return
        from ..images.vm.root_disk import root_disk

        boot_files.check_platform()
        try:
            root_disk(image, progress, math.inf, threading.Event())
        except OSError as error:
            raise SandboxStartError(f"Could not make a disk of the image: {error}") from None

    def start(self, plan: Plan, launch: Launch) -> Instance:
        return self._launch(plan, launch, None)

    def restore(self, plan: Plan, launch: Launch, folder: Path) -> Instance:
        return self._launch(plan, launch, folder.resolve())

    def platform(self, plan: Plan) -> Mapping[str, str]:
        """The `microvm` machine has no versions, so its state fits only the release that wrote it."""
        boot_files.check_platform()
        release = re.search(rb"\d+\.\d+", programs.run(_program(), "--version"))
        cpu = saving.processor(dict(plan.options).get("accel", "kvm"))
        return {"VMM": f"QEMU {release[0].decode() if release else 'of no known version'}", "CPU": cpu}

    def software(self, plan: Plan, launch: Launch) -> str:
        files = [initramfs.boot_file(plan, name) for name in (boot_files.KERNEL, boot_files.INITRAMFS)]
        try:
            image = _root_disk(plan, launch)[0]
        except OSError as error:
            raise SandboxStartError(f"Could not make a disk of the image: {error}") from None
        shape = Shape(plan.limits)
        return repr((image.name, files, locations.stamps(map(str, files)), shape.vcpus, shape.ram))

    def _launch(self, plan: Plan, launch: Launch, saved: Path | None) -> Instance:
        boot_files.check_platform()
        try:
            with ExitStack() as held, ExitStack() as inherited:
                if plan.is_self_contained:
                    return _start_savable(plan, launch, held, inherited, saved)
                return _start(plan, launch, held, inherited)
        except OSError as error:
            raise SandboxStartError(f"The microVM could not start: {error}") from None

    def reap(self, folder: Path) -> None:
        cgroups.reap(folder)


BACKEND: Backend = _Qemu()
