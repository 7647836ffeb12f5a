"""With the policy off, the workspace's promises hold on every backend."""

import os

from tests.workspace.hosts import write

PRELUDE = """
import os
def works(action, *arguments):
    try:
        action(*arguments)
        return True
    except OSError:
        return False
def read(name):
    return open(name).read() if works(open, name) else None
"""


def test_a_mounted_workspace_is_guarded(backend, workspace, start):
    """Under `open/`, which `expose` lifts, each probe must succeed."""
    for top in ("kept", "open"):
        write(workspace / top / ".env")
        write(workspace / top / ".vscode/tasks.json")
    kernel = start(backend, policy="off", expose=["open/.env", "open/.vscode"], max_file_size="2M")
    first = kernel.run(PRELUDE)
    assert "kept/.env" in first.stderr and "open/" not in first.stderr
    for top, reached in (("kept", False), ("open", True)):
        probes = f"read('{top}/.env') == 'canary', works(open, '{top}/.vscode/tasks.json', 'a')"
        assert kernel.value(f"[{probes}, works(os.rename, '{top}', 'moved')]") == [reached] * 3

    assert kernel.run("os.mkdir('new'); os.symlink('../moved', 'new/in')").stderr == ""
    told = kernel.run("os.mkdir('new/.git'); os.symlink('/etc/passwd', 'new/out')").stderr
    assert "new/.git" in told and "new/out" in told

    assert kernel.value("works(open('fits', 'wb').write, bytes(1 << 20))")
    result = kernel.run("with open('large', 'wb') as file: file.write(bytes(3 << 20))")
    assert result.ename == "OSError" and "`max_file_size`" in result.stderr
    assert os.path.getsize(workspace / "large") == 2 << 20

    waiting = kernel.send("print('waiting', flush=True); import time; time.sleep(600)")
    kernel.printed(waiting, "waiting")
    write(workspace / "saved").rename(workspace / "kept/.env")
    result = kernel.collect(waiting)
    assert result.ename == "SandboxDied" and "kept/.env" in result.evalue
