"""Plain and sandboxed kernels, started and driven by the same code."""

import json
import sys
import tempfile
import time
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from sandbox_kernels import locations

PATIENCE = 120


class Kind:
    """A kernelspec in `root`. With `settings` of None it is a plain ipykernel."""

    def __init__(self, root, settings):
        self.folder = root / "workspace"
        self.folder.mkdir(exist_ok=True)
        spec = json.loads((locations.shipped("kernelspecs") / "sandbox-python" / "kernel.json").read_text())
        spec["metadata"]["kernel_provisioner"]["config"] = settings
        if settings is None:
            argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            spec |= {"argv": argv, "metadata": {}}
        self.specs = Path(tempfile.mkdtemp(dir=root))
        (self.specs / "bench").mkdir()
        (self.specs / "bench" / "kernel.json").write_text(json.dumps(spec))
        self.log = (root / "kernels.log").open("a")


class Kernel:
    """`start_seconds` runs from the call that starts it to its first `execute_reply`."""

    def __init__(self, kind):
        specs = KernelSpecManager(kernel_dirs=[str(kind.specs)])
        self.manager = KernelManager(kernel_name="bench", kernel_spec_manager=specs)
        began = time.perf_counter()
        self.manager.start_kernel(cwd=str(kind.folder), stderr=kind.log)
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        self._await_reply(self.client.execute("1+1"))
        self.start_seconds = time.perf_counter() - began

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def restart(self):
        began = time.perf_counter()
        self.manager.restart_kernel(now=True)
        self._await_reply(self.client.execute("1+1"))
        return time.perf_counter() - began

    def subscribe(self):
        """Output is lost until the subscription is in place, so `run` needs this first."""
        self.client.wait_for_ready(PATIENCE)
        return self

    def run(self, code, outputs=0):
        """Seconds until both the reply and the end of the output have arrived."""
        began = time.perf_counter()
        request = self.client.execute(code)
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            outputs -= message["msg_type"] == "display_data"
            is_ours = message["parent_header"].get("msg_id") == request
            if is_ours and message["content"].get("execution_state") == "idle":
                break
        self._await_reply(request)
        if outputs:
            raise RuntimeError(f"{outputs} outputs are missing.")
        return time.perf_counter() - began

    def _await_reply(self, request):
        while (reply := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        if reply["content"]["status"] != "ok":
            raise RuntimeError(reply["content"])
