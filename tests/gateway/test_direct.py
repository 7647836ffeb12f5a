"""A client that ignores provisioners and runs the kernelspec's `argv` gets a sandbox too."""

import json
import subprocess
import sys

import psutil
import pytest
from jupyter_client import BlockingKernelClient

from tests.support.kernel import PATIENCE, eventually, write_spec
from tests.support.processes import alive, files_in

# With no `provisioner_name`, jupyter_client falls back on its local provisioner.
LOCAL = {"metadata": {"kernel_provisioner": {"config": {}}}}


def launch(spec, folder, file):
    """As an editor does: it fills in the connection file and nothing else."""
    argv = json.loads((spec / "kernel.json").read_text())["argv"]
    argv = [sys.executable, *(word.replace("{connection_file}", str(file)) for word in argv[1:])]
    return subprocess.Popen(argv, cwd=folder, stderr=subprocess.PIPE, text=True)


def test_the_local_provisioner_still_gives_a_sandbox(start, workspace, tmp_path, home):
    (tmp_path / "canary").touch()
    (workspace / "sandbox_kernels.py").write_text("open('imported on the host', 'w')")
    kernel = start(spec=LOCAL)
    assert type(kernel.manager.provisioner).__name__ == "LocalProvisioner"
    assert kernel.value("import os\nos.path.exists('../canary')") is False
    assert not (workspace / "imported on the host").exists()

    request = kernel.send("import time; print('asleep', flush=True); time.sleep(600)")
    kernel.printed(request, "asleep")
    kernel.manager.interrupt_kernel()
    assert kernel.collect(request).ename == "KeyboardInterrupt"
    process = kernel.manager.provisioner.process
    kernel.manager.shutdown_kernel()
    assert (process.returncode, files_in(home / ".run")) == (0, [])


def test_the_specs_settings_apply_and_sigterm_ends_it(home, workspace, tmp_path):
    spec, file = (
        write_spec(home / ".local/share/jupyter/kernels", policy="strict"),
        tmp_path / "connection.json",
    )
    with launch(spec, workspace, file) as process:
        try:
            assert eventually(lambda: file.exists() and file.read_text().endswith("}"))
            client = BlockingKernelClient(connection_file=str(file))
            client.load_connection_file()
            reply = client.execute("import subprocess", reply=True, timeout=PATIENCE)
            client.stop_channels()
            assert reply["content"]["ename"] == "PolicyViolation"
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.terminate()
    assert (alive(family), file.exists(), files_in(home / ".run")) == ([], False, [])


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [({"memroy": 1}, 2, "Did you mean"), ({"command": "python -m absent {connection_file}"}, 3, "absent")],
)
def test_a_failed_start_is_one_message(home, workspace, tmp_path, settings, status, words):
    spec = write_spec(home / ".local/share/jupyter/kernels", **settings)
    process = launch(spec, workspace, tmp_path / "connection.json")
    _, message = process.communicate(timeout=PATIENCE)
    assert (process.returncode, words in message, "Traceback" in message) == (status, True, False)
    assert files_in(home / ".run") == []
