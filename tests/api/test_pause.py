"""What `Sandbox` adds to a pause. The conformance suite shows that each backend stands still."""

import asyncio

import pytest

from sandbox_kernels import AsyncSandbox, SandboxError
from sandbox_kernels.client.api import kernel
from sandbox_kernels.control import live_gateways
from tests.support.cells import until_it_prints

STATE = "open(f'/proc/{child.pid}/stat').read().split()[2]"


def test_a_paused_sandbox_refuses_work_and_keeps_what_a_cell_had_stopped(box):
    stop = "child = subprocess.Popen(['sleep', '600'])\nchild.send_signal(signal.SIGSTOP)"
    assert box.run(f"import os, signal, subprocess\n{stop}\nos.waitpid(child.pid, os.WUNTRACED)").ok
    box.pause()
    box.pause()
    try:
        for call in (lambda: box.run("1"), box.list_files, lambda: box.write_file("a", "b")):
            with pytest.raises(SandboxError, match="Call `resume`"):
                call()
        assert box.usage().pids > 1
    finally:
        box.resume()
    box.resume()
    cell = box.run(f"state = {STATE}\nchild.kill()\nchild.wait()\nstate")
    assert (cell.result, cell.state_lost) == ("'T'", False)


def test_a_paused_sandbox_can_be_cancelled_restarted_killed_and_closed(monkeypatch):
    async def main():
        async with AsyncSandbox() as box:
            cell = await until_it_prints(box, "import time\nkept = 1\nprint(flush=True)\ntime.sleep(600)")
            await box.pause()
            cell.cancel()
            await asyncio.sleep(3 * kernel._INTERRUPT_SECONDS)  # A cell that is not paused gets two.
            monkeypatch.undo()
            await box.resume()
            assert (await box.run("kept")).result == "1"

            await box.pause()
            await box.restart()
            assert (await box.run("kept")).error.name == "NameError"

            await box.pause()
            await live_gateways()[0].call("kill")
            await box.resume()
            assert (await box.run("1")).state_lost
            await box.pause()
        assert live_gateways() == []

    monkeypatch.setattr(kernel, "_INTERRUPT_SECONDS", 0.2)
    asyncio.run(main())
