"""A microVM for each kernel: QEMU's `microvm` machine, with no network device and the bridge over vsock."""

from __future__ import annotations

import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from ..errors import SandboxStartError
from ..images.vm import boot_files, cpio, programs
from ..linux import cgroups
from ..linux.launcher import memory_file
from ..linux.limiter import Limiter
from ..plan import Mount, Plan
from .base import Backend, Instance, Launch
from .vm import accelerators, initramfs, shares, vsock
from .vm.machine import Machine
from .vm.monitor import Monitor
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
    *("-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"),
    *("-device", "virtio-rng-device", "-device", "virtio-balloon-device,free-page-reporting=on"),
)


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

    def add_processor(self, accel: str, shape: Shape) -> None:
        arguments = _KERNEL_ARGUMENTS
        if accel == "kvm":
            self.devices = (accelerators.KVM_DEVICE,)
            # Without nested virtualisation and performance counters, the guest meets much less of KVM.
            self.argv += ["-accel", "kvm", "-cpu", "host,vmx=off,svm=off,pmu=off"]
        else:
            self.argv += ["-accel", "tcg,tb-size=128", "-cpu", f"{_EMULATED_CPU},svm=off"]
            arguments += _EMULATED_ARGUMENTS + _emulated_clock()
        self.add("-smp", str(shape.vcpus))
        self.add("-m", f"{shape.ram // MIB}M")
        self.add("-object", f"memory-backend-memfd,id=ram,size={shape.ram},share=on")
        self.add("-append", arguments)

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


def _add_root(command: _Command, plan: Plan, launch: Launch) -> Mapping[str, str]:
    """Returns the variables that the image sets."""
    if plan.image is None:
        return {}
    from ..images.vm.root_disk import root_disk

    disk, env = root_disk(plan.image, launch.progress, launch.deadline, launch.cancelled)
    command.add_disk("image", command.show("image", disk), read_only=True)
    return env


def _start(plan: Plan, launch: Launch, held: ExitStack, inherited: ExitStack) -> Machine:
    options = dict(plan.options)
    accel = options.get("accel", "kvm")
    patience = accelerators.check(accel, launch.deadline, plan.limits.cpus)
    transport = options.get("vsock", "auto")
    if transport == "auto":
        transport = "vhost" if vsock.has_vhost() else "unix"
    shape = Shape(plan.limits)
    qemu = programs.find("qemu-system-x86_64", "the package qemu-system-x86")

    command = _Command(qemu, inherited)
    command.add_processor(accel, shape)
    command.add("-kernel", command.show("kernel", initramfs.boot_file(plan, boot_files.KERNEL)))
    image_env = _add_root(command, plan, launch)
    scratch = command.inherit(inherited.enter_context(scratch_disk(plan.limits.disk)))
    command.add("-add-fd", f"fd={scratch},set=1")
    command.add_disk("scratch", "/dev/fdset/1", read_only=False)

    processes = Processes(Limiter(shape.host_limits(), launch.id, launch.folder), plan.account)
    held.callback(processes.destroy)
    for tag in shares.tags(plan):
        connection = shares.serve(tag, plan.mounts, launch.folder, processes)
        command.add_helper(tag, connection, f"vhost-user-fs-device,tag={tag}")
    door = held.enter_context(closing(_add_vsock(command, transport, launch, processes)))
    ramdisk = memory_file(cpio.whole_pages(initramfs.build(plan, shape, door, image_env)))
    inherited.callback(os.close, ramdisk)
    command.add("-initrd", f"/proc/self/fd/{command.inherit(ramdisk)}")

    console, theirs = socket.socketpair()
    held.enter_context(console)
    with theirs:
        processes.start(
            command.argv, command.mounts, fds=command.fds, stdio=theirs.fileno(), devices=command.devices
        )
    isolation = f"{accelerators.ISOLATION[accel].format(vmm='QEMU')}, over {vsock.NAMES[transport]}"
    return Machine(isolation, shape, launch, processes, Monitor(console, door, patience), held.pop_all())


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
        boot_files.check_platform()
        try:
            with ExitStack() as held, ExitStack() as inherited:
                return _start(plan, launch, held, inherited)
        except OSError as error:
            raise SandboxStartError(f"The microVM could not start: {error}") from None

    def reap(self, folder: Path) -> None:
        cgroups.reap(folder)


BACKEND: Backend = _Qemu()
