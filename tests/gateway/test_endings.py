"""Starts that fail and kernels that die: each says why, and leaves nothing."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
from jupyter_client import AsyncKernelManager
from traitlets.config import Config

from sandbox_kernels import SandboxError, SandboxStartError, SettingsError
from sandbox_kernels.control import ControlClient, live_gateways
from tests.support.kernel import eventually, write_spec
from tests.support.processes import alive, cgroups_named, files_in, sandbox_ids

NEVER_READY = ["python", "-c", "import time; open('up', 'w'); time.sleep(600)", "{connection_file}"]


@pytest.fixture
def nothing_left(home):
    before = psutil.Process().children(recursive=True)
    yield
    assert [each for each in alive(psutil.Process().children(recursive=True)) if each not in before] == []
    assert files_in(home / ".run") == []


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"memroy": "1G"}, SettingsError, "Did you mean `memory`"),
        ({"memory": "lots"}, SettingsError, "512M"),
        ({"mounts": ["/no/such/folder"]}, SettingsError, "/no/such/folder"),
        ({"policy": "missing.toml"}, SettingsError, "missing.toml"),
        ({"manager": {"config": Config(SandboxProvisioner={"polcy": "off"})}}, SettingsError, "`policy`"),
        ({"manager": {"config": Config(Session={"key": b""})}}, SettingsError, "empty key"),
        (
            {"command": ["python", "-m", "absent", "{connection_file}"]},
            SandboxStartError,
            "No module named absent",
        ),
        ({"command": ["/usr/bin/absent", "{connection_file}"]}, SandboxError, "/usr/bin/absent"),
        ({"command": NEVER_READY, "start_timeout": 1}, SandboxStartError, "`start_timeout`"),
        ({"backend": "docker"}, SandboxStartError, "Docker"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_start(start, nothing_left, keywords, error, words):
    with pytest.raises(error) as caught:
        start(**keywords)
    assert words in str(caught.value) and "Traceback" not in str(caught.value)


def test_a_cancelled_start(home, workspace, nothing_left):
    write_spec(home / ".local/share/jupyter/kernels", command=NEVER_READY)

    async def cancel():
        starting = asyncio.ensure_future(
            AsyncKernelManager(kernel_name="test").start_kernel(cwd=str(workspace))
        )
        assert await asyncio.to_thread(eventually, (workspace / "up").exists)
        starting.cancel()
        await starting

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())


def test_traits_are_weaker_than_the_kernelspec(start):
    config = Config(SandboxProvisioner={"disk": "8M", "env": {"FROM": "traits"}})
    kernel = start(manager={"config": config}, disk="16M")
    assert kernel.status()["limits"]["disk"]["value"] == 16 << 20
    assert kernel.value("import os\nos.environ['FROM']") == "traits"


def test_a_cell_sent_to_a_dead_kernel_is_told_so(start):
    kernel = start(policy="off")
    assert "status 3" in kernel.run("import os; os._exit(3)").evalue
    late = kernel.run("open('ran', 'w')")
    assert (late.ename, late.states, "did not run" in late.evalue) == ("SandboxDied", ["busy", "idle"], True)
    kernel.restart(now=True)
    assert kernel.value("import os\nos.path.exists('ran')") is False


def test_a_death_between_cells_is_reported_by_the_next_kernel(start):
    kernel = start(policy="off")
    kernel.run("import os, signal; signal.signal(signal.SIGUSR1, lambda *_: None); kept = 1")
    kernel.manager.signal_kernel(6)
    assert eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True)
    assert "SIGABRT" in kernel.run("1").stderr
    assert kernel.run("1").stderr == ""


def test_exit_is_an_ordinary_end(start):
    kernel = start()
    assert kernel.run("exit()").status == "ok"
    assert eventually(lambda: not kernel.manager.is_alive())
    assert kernel.status()["exit_status"] == 0


def test_a_shutdown_runs_the_kernels_exit_handlers(start, workspace):
    kernel = start()
    kernel.run("import atexit; atexit.register(lambda: open('bye', 'w').close())")
    kernel.manager.shutdown_kernel()
    assert (workspace / "bye").exists()


def test_a_killed_gateway_is_replaced_on_the_same_ports(start, home):
    kernel = start()
    ports, (old,) = kernel.manager.ports, sandbox_ids(home / ".run")
    os.kill(kernel.status()["pid"], 9)
    assert eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True, newports=True)
    assert kernel.client.get_iopub_msg(timeout=kernel.patience)
    assert (kernel.manager.ports, kernel.value("1")) == (ports, 1)
    assert old not in sandbox_ids(home / ".run") and cgroups_named(old) == []


@pytest.mark.parametrize("victim", ["client", "gateway"])
@pytest.mark.parametrize("depth", [1, 2, 3], ids=["gateway", "launcher", "agent"])
def test_sigkill_early_in_a_start(home, workspace, start, victim, depth):
    write_spec(home / ".local/share/jupyter/kernels")
    code = "import jupyter_client as j\ntry: j.KernelManager(kernel_name='test').start_kernel()\nfinally: input()"
    with subprocess.Popen([sys.executable, "-P", "-c", code], cwd=workspace, stdin=subprocess.PIPE) as owner:
        descendants = psutil.Process(owner.pid).children
        family = eventually(lambda: len(found := descendants(recursive=True)) >= depth and found)
        ids = sandbox_ids(home / ".run")
        os.kill(owner.pid if victim == "client" else family[0].pid, 9)
        assert eventually(lambda: not alive(family), 5)
        owner.kill()
    start().close()
    assert files_in(home / ".run") + cgroups_named(*ids) == []


@pytest.mark.parametrize("name", ["short", "long" * 30])
def test_the_control_endpoint_needs_its_token(start, home, monkeypatch, name):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(home / name))
    start()
    (client,) = live_gateways()
    assert asyncio.run(client.call("status"))["state"] == "idle"
    with pytest.raises(SandboxError, match="does not know this caller"):
        asyncio.run(ControlClient(client.id, client.address, "guess").call("kill"))
    assert (home / name / "sandbox-kernels" / client.id).stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_kernel_that_goes_idle_without_a_reply_goes_on(start):
    kernel = start(policy="off")
    lost = kernel.run(
        "kept, own = 1, get_ipython().kernel\n"
        "def fail(*_): del own.finish_metadata; raise KeyboardInterrupt\n"
        "own.finish_metadata = fail"
    )
    assert (lost.ename, "without a reply" in lost.evalue, kernel.value("kept")) == ("SandboxError", True, 1)
