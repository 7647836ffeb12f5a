"""Which files `run` reads, writes and shows to notebooks."""

import os
import stat

import pytest

from sandbox_kernels.client import files


def test_results_mirror_the_inputs_and_are_no_inputs_next_time(terminal):
    terminal.notebook("a/hw.ipynb", "'a'")
    terminal.notebook("b/hw.ipynb", "'b'")
    for ignored in ("a/.ipynb_checkpoints/hw-checkpoint.ipynb", "a/hw.out.ipynb", "results/a/hw.ipynb"):
        terminal.notebook(ignored, "1 / 0")
    assert list(terminal.reports(".", "a/hw.ipynb", "-o", "results", "-j", 2)) == ["a/hw.ipynb", "b/hw.ipynb"]
    assert terminal.outputs("results/a/hw.ipynb") == ["'a'"]
    assert terminal.outputs("results/b/hw.ipynb") == ["'b'"]


def test_an_input_is_overwritten_when_named_and_stays_private(terminal):
    path = terminal.notebook("a.ipynb", "1")
    path.chmod(0o600)
    terminal.run("run", "a.ipynb", "-o", "a.ipynb")
    assert terminal.outputs("a.ipynb") == ["1"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert os.listdir(terminal.folder) == ["a.ipynb"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.ipynb", "-o", "."], "would overwrite the input a.ipynb"),
        (["a.ipynb", "a.out.ipynb"], "would overwrite the input a.out.ipynb"),
        (["a.ipynb", "a"], "would both be saved as"),
        (["a.ipynb", "a.out.ipynb", "-o", "x.ipynb"], "there are 2 notebooks"),
        (["a.ipynb", "-o", "a/x.ipynb"], "is not a folder"),
        (["a.ipynb", "-o", "link/x.ipynb"], "a notebook could have made"),
        (["empty"], "no notebooks"),
    ],
)
def test_a_layout_that_would_lose_something_is_refused(terminal, arguments, message):
    before = {path: path.read_bytes() for path in map(terminal.notebook, ["a", "a.ipynb", "a.out.ipynb"])}
    (terminal.folder / "empty").mkdir()
    (terminal.folder / "link").symlink_to(terminal.home)
    assert message in terminal.run("run", *arguments, status=2).stderr
    assert {path: path.read_bytes() for path in terminal.folder.iterdir() if path.is_file()} == before


def test_a_link_outside_every_workspace_is_the_users_own(terminal):
    terminal.notebook("inputs/a.ipynb", "1")
    (terminal.root / "disk").mkdir()
    (terminal.folder / "results").symlink_to(terminal.root / "disk")
    terminal.run("run", "inputs", "-o", "results")
    assert terminal.outputs(terminal.root / "disk" / "a.ipynb") == ["1"]


def test_a_link_found_in_a_folder_is_not_read(terminal):
    private = terminal.notebook(terminal.home / "answers.ipynb", "'the answers'")
    (terminal.folder / "a.ipynb").symlink_to(private)
    assert "is a link" in terminal.reports(".", status=2)["a.ipynb"]["message"]
    assert os.listdir(terminal.folder) == ["a.ipynb"]


def test_a_link_planted_at_the_result_is_replaced(terminal):
    canary = terminal.home / "canary"
    canary.write_text("untouched")
    terminal.notebook("a.ipynb", f"import os\nos.symlink({str(canary)!r}, 'a.out.ipynb')\n1")
    terminal.run("run", "a.ipynb", "--policy", "off")
    assert canary.read_text() == "untouched"
    assert terminal.outputs("a.out.ipynb") == ["1"]


def test_a_link_planted_at_a_folder_is_neither_written_through_nor_run_in(terminal):
    elsewhere = terminal.root / "elsewhere"
    elsewhere.mkdir()
    plant = f"for name in ('results', 'b'): os.symlink({str(elsewhere)!r}, name)"
    terminal.notebook("a.ipynb", "import os\nos.rename('b', 'moved')", plant)
    terminal.notebook("b/b.ipynb", "open('escaped', 'w').close()")
    reports = terminal.reports(".", "-o", "results", "--policy", "off", status=2)
    assert "`results` is a link" in reports["a.ipynb"]["message"]
    assert "replaced by a link" in reports["b/b.ipynb"]["message"]
    assert os.listdir(elsewhere) == []


def test_inputs_are_read_before_any_notebook_can_change_them(terminal):
    terminal.notebook("a.ipynb", "open('b.ipynb', 'w').close()")
    terminal.notebook("b.ipynb", "'original'")
    terminal.run("run", ".")
    assert (terminal.folder / "b.ipynb").read_text() == ""
    assert terminal.outputs("b.out.ipynb") == ["'original'"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(TypeError):
        files.write(path, "not bytes")
    assert (os.listdir(tmp_path), path.read_text()) == (["result"], "old")


SNOOP = """
import os
open("note-{name}", "w").write("secret")
for folder, _, names in os.walk({top!r}):
    for name in names:
        try:
            if "secret" in open(os.path.join(folder, name)).read():
                print(os.path.relpath(os.path.join(folder, name), {top!r}))
        except OSError:
            pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("output", [[], ["-o", "results"]], ids=["beside", "folder"])
@pytest.mark.parametrize("places", [("a", "b"), ("a/a", "b/b")], ids=["one folder", "a folder each"])
def test_discard_keeps_submissions_apart(terminal, places, output):
    (terminal.folder / "pyproject.toml").touch()  # An enclosing project, which a kernel can normally read.
    for place in places:
        terminal.notebook(f"{place}.ipynb", SNOOP.format(name=place[0], top=str(terminal.folder)))
    first, second = places
    folder = os.path.dirname(second)
    terminal.notebook(f"{first}.out.ipynb", "'a secret of an earlier run'")
    terminal.notebook(
        os.path.join(os.path.dirname(first), ".ipynb_checkpoints/a-checkpoint.ipynb"), "'secret'"
    )
    (terminal.folder / folder / "data.txt").write_text("a secret for everyone")

    def seen_by_second(mode):
        terminal.run("run", ".", *output, "--workspace-mode", mode, "--policy", "off")
        return set(
            terminal.outputs(f"results/{second}.ipynb" if output else f"{second}.out.ipynb")[0].split()
        )

    own = {f"{second}.ipynb", os.path.join(folder, "data.txt"), os.path.join(folder, "note-b")}
    assert seen_by_second("discard") == own
    assert not list(terminal.folder.rglob("note-*"))
    assert seen_by_second("rw") > own | {f"{first}.ipynb", f"{first}.out.ipynb"}
