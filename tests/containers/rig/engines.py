"""Real Docker and Podman engines, private to a test run: own namespaces, storage and configuration."""

import contextlib
import ctypes
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sandbox_kernels.images.oci.docker import DockerEngine
from sandbox_kernels.images.oci.podman import PodmanEngine
from tests.support.kernel import eventually
from tests.support.processes import alive

CLONE_NEWNET = 0x40000000
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def need(*programs):
    if os.name != "posix" or os.geteuid() != 0:
        pytest.skip("starting a private engine needs root")
    for program in programs:
        if not shutil.which(program, path=PATH):
            pytest.skip(f"{program} is not installed; see .ci/install-containers")


def own_cgroup():
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path for _, controllers, path in rows}
    return paths.get("memory", paths.get("")).rstrip("/")


class PrivateEngine(contextlib.ExitStack):
    """A folder, a cgroup beneath ours, and namespaces with an empty /run and no network but loopback."""

    name: str

    def __enter__(self):
        super().__enter__()
        try:
            self._prepare()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def _prepare(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"sk-{self.name}-", dir="/var/tmp"))
        self.callback(shutil.rmtree, self.folder)
        self.folder.chmod(0o711)
        self.cgroup = f"{own_cgroup()}/{self.folder.name}"
        self.callback(self._remove_cgroups)
        self._before_namespaces()
        script = "mount -t tmpfs run /run && ip link set lo up && echo ready && exec cat"
        unshare = ["unshare", "--mount", "--net", "--propagation", "slave", "sh", "-c", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = self.enter_context(subprocess.Popen(unshare, env={"PATH": PATH}, **pipes))
        assert self._holder.stdout.readline() == b"ready\n"
        self.inside = ["nsenter", f"--target={self._holder.pid}", "--mount", "--net"]
        self.callback(self.stop)

    def _before_namespaces(self):
        pass

    def _cgroup_folders(self):
        top = Path("/sys/fs/cgroup")
        return [path for root in (top, *top.iterdir()) if (path := Path(f"{root}{self.cgroup}")).is_dir()]

    def _remove_cgroups(self):
        for tree in self._cgroup_folders():
            for folder, _, _ in os.walk(tree, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def guest_pids(self):
        """Every process in a container or build step of this engine."""
        files = (file for tree in self._cgroup_folders() for file in tree.glob("*/cgroup.procs"))
        found = set()
        for file in files:
            with contextlib.suppress(OSError):
                found.update(map(int, file.read_text().split()))
        return found

    def listen(self):
        """A listening socket on the engine's own loopback."""

        def bind():
            with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return socket.create_server(("127.0.0.1", 0))

        with ThreadPoolExecutor(1) as thread:  # Only this thread changes its namespace.
            return thread.submit(bind).result()

    def cli(self, *words, **options):
        """Run the engine's own command."""
        env = {"PATH": PATH, "HOME": str(self.folder), **self.environ}
        done = subprocess.run([self.program, *words], env=env, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def containers(self):
        return self.cli("ps", "--all", "--quiet").split()

    def images(self):
        return sorted(self.cli("images", "--all", "--format", "{{.ID}} {{.Repository}}").splitlines())


class PrivateDocker(PrivateEngine):
    name = program = "docker"
    daemon = None

    def start(self):
        self.environ = {"DOCKER_HOST": f"unix://{self.folder}/docker.sock"}
        config = {
            "hosts": [self.environ["DOCKER_HOST"]],
            "data-root": f"{self.folder}/data",
            "exec-root": f"{self.folder}/exec",
            "pidfile": f"{self.folder}/pid",
            "cgroup-parent": self.cgroup,
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
        }
        if runsc := shutil.which("runsc", path=PATH):
            config["runtimes"] = {"runsc": {"path": runsc, "runtimeArgs": ["--network=none"]}}
        (self.folder / "daemon.json").write_text(json.dumps(config))
        notice = self.folder / "notify"
        # After a SIGKILL, a new daemon would wait for the dead containerd that these name.
        for stale in (notice, self.folder / "pid", *self.folder.glob("exec/containerd/containerd.[ps]*")):
            stale.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ready, open(self.folder / "log", "a") as log:
            ready.bind(str(notice))
            ready.settimeout(90)
            dockerd = [
                "setpriv",
                "--pdeathsig",
                "TERM",
                "dockerd",
                f"--config-file={self.folder}/daemon.json",
            ]
            env = {"PATH": PATH, "HOME": str(self.folder), "NOTIFY_SOCKET": str(notice)}
            self.daemon = subprocess.Popen(
                [*self.inside, *dockerd], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                while b"READY=1" not in ready.recv(4096):
                    pass
            except TimeoutError:
                pytest.fail(f"dockerd did not start:\n{(self.folder / 'log').read_text()[-3000:]}")

    def stop(self, how="terminate"):
        if self.daemon and self.daemon.poll() is None:
            helpers = psutil.Process(self.daemon.pid).children()
            getattr(self.daemon, how)()
            self.daemon.wait()
            for helper in alive(helpers):  # A killed daemon leaves its containerd.
                with contextlib.suppress(psutil.NoSuchProcess):
                    helper.kill()

    def client(self):
        return contextlib.closing(DockerEngine(self.environ))


class PrivatePodman(PrivateEngine):
    name = "podman"

    def _before_namespaces(self):
        # Mounts that a root caller stages here must show in Podman's namespace, as they do on a usual host.
        self._shared = self.folder / "run"
        self._shared.mkdir()
        subprocess.run(["mount", "--make-shared", "-t", "tmpfs", "run", self._shared], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", self._shared], check=True)

    def start(self):
        folder, self.program = self.folder, str(self.folder / "podman")
        (folder / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=8192:8192"]\n'
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nlock_type = "file"\n'
            f'[network]\nnetwork_config_dir = "{folder}/networks"\n'
        )
        (folder / "storage.conf").write_text(
            f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/data"\nrunroot = "/run/storage"\n'
        )
        (folder / "registries.conf").write_text('[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n')
        Path(self.program).write_text(
            "#!/bin/sh\n"
            f'if [ $1 = create ]; then shift; set -- create --cgroup-parent={self.cgroup} "$@"; fi\n'
            # A build runs in the very cgroup that it is given, which must then have no children.
            f'if [ $1 = build ]; then shift; set -- build --cgroup-parent={self.cgroup}/build-$$ "$@"; fi\n'
            f"export CONTAINERS_CONF={folder}/containers.conf CONTAINERS_STORAGE_CONF={folder}/storage.conf\n"
            f"export CONTAINERS_REGISTRIES_CONF={folder}/registries.conf\n"
            '[ -n "$CONTAINER_HOST" ] || unset CONTAINER_HOST\n'
            f"""exec {shlex.join(self.inside)} sh -c 'cd "$0" && exec podman "$@"' "$PWD" "$@"\n"""
        )
        os.chmod(self.program, 0o755)
        self.environ = {
            "PODMAN_BINARY": self.program,
            "CONTAINER_HOST": "",
            "XDG_RUNTIME_DIR": str(self._shared),
        }

    @contextlib.contextmanager
    def service(self, url):
        """Gives the variables that make the command a remote client, as it is with a `podman machine`."""
        environ = self.environ | {"CONTAINER_HOST": url}

        def answers():
            asked = subprocess.run(
                [self.program, "version"], env={"PATH": PATH, **environ}, capture_output=True
            )
            return asked.returncode == 0

        serve = [self.program, "system", "service", "--time=0", url]
        with subprocess.Popen(serve, env={"PATH": PATH, "HOME": str(self.folder)}) as service:
            try:
                assert eventually(answers)
                yield environ
            finally:
                service.terminate()

    def stop(self):
        self.cli("rm", "--all", "--force", "--time=0")

    def containers(self):
        return self.cli("ps", "--all", "--external", "--quiet").split()

    def client(self):
        return contextlib.closing(PodmanEngine(self.environ))
