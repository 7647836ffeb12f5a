"""The batch tools that people already use, on a sandboxed kernel."""

import sys

import pytest
from nbformat.v4 import new_code_cell

from tests.cli.terminal import REFUSED


@pytest.fixture
def course(terminal):
    terminal.run("install", "course", "--policy", "strict")


def test_the_command_has_three_spellings(terminal):
    assert "Run notebooks, each in a fresh sandbox" in terminal.run("--help").stdout
    version = terminal.run("--version").stdout.split()[-1]
    assert terminal.run("sandbox", "--version", program="jupyter").stdout.split()[-1] == version
    assert (
        terminal.run("-m", "sandbox_kernels", "--version", program=sys.executable).stdout.split()[-1]
        == version
    )


@pytest.mark.slow
def test_nbconvert(terminal, course):
    terminal.notebook("inner/a.ipynb", "print(open('data.txt').read() * 2)", REFUSED)
    (terminal.folder / "inner/data.txt").write_text("echo")
    options = ["--to", "html", "--execute", "--allow-errors", "--ExecutePreprocessor.kernel_name=course"]
    terminal.run("nbconvert", *options, "inner/a.ipynb", program="jupyter")
    page = (terminal.folder / "inner/a.html").read_text()
    assert "echoecho" in page and "PolicyViolation" in page


@pytest.mark.slow
def test_papermill_with_parameters(terminal, course):
    defaults = new_code_cell("n, word = 1, ''", metadata={"tags": ["parameters"]})
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    terminal.notebook("a.ipynb", defaults, "print(word * n)", REFUSED, "4", kernelspec=kernelspec)
    arguments = ["a.ipynb", "b.ipynb", "-k", "course", "-p", "n", 3, "-p", "word", "é"]
    process = terminal.start(*arguments, program="papermill")
    assert "PolicyViolation" in process.communicate()[1]
    assert process.returncode == 1
    assert terminal.outputs("b.ipynb") == ["", "", "ééé\n", "PolicyViolation", ""]
