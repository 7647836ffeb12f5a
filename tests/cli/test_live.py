import psutil
import pytest

from tests.cli.terminal import reports_in, signal_then_wait, still_running


def test_with_no_sandboxes(terminal):
    assert terminal.run("ps").stdout == "No sandboxes are running.\n"
    assert terminal.sandboxes() == []
    assert "`sandbox-kernels ps` lists them" in terminal.run("kill", "abc", status=2).stderr


@pytest.mark.slow
def test_ps_shows_sandboxes_and_kill_ends_just_one(terminal):
    for name in "ab":
        terminal.notebook(f"{name}/hw.ipynb", signal_then_wait("began"), "2")
    process = terminal.start("run", ".", "-j", 2, "--memory", "512M", "--json")
    for name in "ab":
        terminal.wait_for_file(f"{name}/began", process)
    first, second = sorted(terminal.sandboxes(), key=lambda status: status["workspace"])
    assert (first["state"], first["workspace"]) == ("busy", str(terminal.folder / "a"))
    assert " ".join(first) == (
        "id kernel_id pid state started backend isolation image workspace session policy limits usage"
    )
    assert 10 << 20 < first["usage"]["memory"] < first["limits"]["memory"]["value"] == 512 << 20
    (row,) = [line for line in terminal.run("ps").stdout.splitlines() if line.startswith(first["id"])]
    assert "busy" in row and "/512M" in row

    terminal.run("kill", first["id"], "", status=2)
    terminal.run("kill", first["id"][:-1])
    terminal.wait_for_file("a/hw.out.ipynb", process)
    assert [(status["id"], status["state"]) for status in terminal.sandboxes()] == [(second["id"], "busy")]
    terminal.run("kill", second["kernel_id"])
    for report in reports_in(process.communicate()[0]).values():
        assert (report["outcome"], report["errors"][0]["name"], report["not_run"]) == (
            "failed",
            "SandboxDied",
            [2],
        )


@pytest.mark.slow
def test_a_killed_gateway_fails_only_its_notebook(terminal):
    terminal.notebook("a.ipynb", signal_then_wait("began"), "2")
    terminal.notebook("b.ipynb", "1")
    process = terminal.start("run", ".", "--json")
    terminal.wait_for_file("began", process)
    (status,) = terminal.sandboxes()
    gateway = psutil.Process(status["pid"])
    assert gateway in psutil.Process(process.pid).children(recursive=True)
    gateway.kill()
    reports = reports_in(process.communicate()[0])
    assert [(report["outcome"], report["not_run"]) for report in reports.values()] == [
        ("failed", [2]),
        ("ok", []),
    ]
    assert terminal.outputs("a.out.ipynb")[0].endswith("SandboxDied")


def test_a_killed_run_leaves_no_sandbox(terminal):
    terminal.notebook("a.ipynb", signal_then_wait("began"))
    process = terminal.start("run", "a.ipynb")
    terminal.wait_for_file("began", process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert children and not still_running(children)
    assert terminal.sandboxes() == []
    assert list((terminal.root / "temp").iterdir()) == []
