"""Rootless engines, run by an ordinary user who exists only in the engine's own mount namespace."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

import sandbox_kernels
from tests.support.kernel import eventually

from .engines import PATH, PrivateEngine

UID = 54321
_ACCOUNT_FILES = {
    "passwd": f"root:x:0:0::/root:/bin/sh\ntester:x:{UID}:{UID}::/nonexistent:/bin/sh\n",
    "group": f"root:x:0:\ntester:x:{UID}:\n",
    "subuid": "tester:3000000:65536\n",
    "subgid": "tester:3000000:65536\n",
}


class Rootless(PrivateEngine):
    """`as_user` goes before a command."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        self._daemon = None

    def start(self):
        for name, content in _ACCOUNT_FILES.items():
            (self.folder / name).write_text(content)
            self._as_root("mount", "--bind", self.folder / name, f"/etc/{name}")
        self._reveal(sys.prefix, sys.base_prefix, Path(sandbox_kernels.__file__).parents[1])
        self.home, runtime = self.own("home"), self.own("run")
        variables = {"PATH": PATH, "HOME": self.home, "XDG_RUNTIME_DIR": runtime, "TMPDIR": self.own("tmp")}
        self.as_user = [
            *self.inside,
            *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "--pdeathsig=TERM"),
            *("env", "--ignore-environment", f"--chdir={self.home}"),
            *(f"{name}={value}" for name, value in variables.items()),
        ]
        if self.name == "docker":
            self._start_docker(runtime)
        else:
            self.as_user.append(
                "STORAGE_DRIVER=overlay"
            )  # Older releases would copy the image for each container.

    def own(self, name):
        """A new folder that is the user's alone."""
        (folder := self.folder / name).mkdir(0o700)
        os.chown(folder, UID, UID)
        return folder

    def _as_root(self, *command):
        subprocess.run([*self.inside, *command], env={"PATH": PATH}, check=True)

    def _reveal(self, *folders):
        """Python and the checkout may lie in a home folder that is closed to other users."""
        hidden = {
            folder: closed[-1]
            for folder in sorted({Path(each).resolve() for each in folders})
            if (closed := [each for each in (folder, *folder.parents) if not each.stat().st_mode & 0o001])
        }
        for number, folder in enumerate(hidden):
            self._as_root("mount", "--bind", "--mkdir", folder, f"/run/kept/{number}")
        for closed in set(hidden.values()):
            self._as_root("mount", "-t", "tmpfs", "-o", "mode=755", "open", closed)
        for number, folder in enumerate(hidden):
            self._as_root("mount", "--bind", "--mkdir", f"/run/kept/{number}", folder)

    def _start_docker(self, runtime):
        kit = ("rootlesskit", "--net=host", "--copy-up=/run", "--propagation=rslave")
        options = ("--bridge=none", "--iptables=false", "--ip6tables=false", "--ip-forward=false")
        with open(self.folder / "log", "w") as log:
            self._daemon = subprocess.Popen(
                [*self.as_user, *kit, "dockerd", *options], stdout=log, stderr=log
            )
        eventually(lambda: (runtime / "docker.sock").exists() or self._daemon.poll() is not None)
        assert self._daemon.poll() is None, (self.folder / "log").read_text()[-3000:]
        self.as_user.append(f"DOCKER_HOST=unix://{runtime}/docker.sock")

    def stop(self):
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()
        for file in self.folder.glob("run/libpod/tmp/pause.pid"):  # It holds Podman's user namespace open.
            psutil.Process(int(file.read_text())).kill()

    def run(self, *command, **options):
        return subprocess.run([*self.as_user, *command], capture_output=True, text=True, **options)

    def cli(self, *words, **options):
        done = self.run(self.name, *words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()
