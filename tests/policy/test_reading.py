"""How cells are read: IPython's syntax, names across cells, and text that does not parse."""

import ast
import subprocess
import sys

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from sandbox_kernels.policy.analysis.python import syntax
from sandbox_kernels.policy.verdict import as_data, explain
from tests.policy.screening import WIPE, new_screen, refusals


@pytest.mark.parametrize(
    "code",
    [
        "!ls -l",
        "!!ls",
        "x = !ls | wc",
        "a, b = %sx ls",
        "%time f(1)",
        "if x:\n    !echo 'a' \\\n  b\n    %cd ..",
        "x = (1\n% 2)",
        "x = 1 \\\n% 2",
        "x = '''\n!ls\n'''",
        "x != 1; y %= 2",
        "f(a=1)  # x = !ls",
        "/f a b",
        ",f a b",
        ";f a b",
        ">>> x = 1\n>>> !ls",
        "In [1]: x = 1\n   ...: y = 2",
        "\n\n   x = 1\n   !ls",
    ],
)
def test_escapes_mean_what_they_mean_to_ipython(code):
    ours = syntax.expand_escapes(syntax.clean(code))
    assert ast.dump(ast.parse(ours)) == ast.dump(ast.parse(TransformerManager().transform_cell(code)))


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (f"x = 1\n\n{WIPE}", 3),
        (f"\n\n%%time\nx = 1\n{WIPE}", 5),
        (f"%%capture out\n{WIPE}", 2),
        (f"x = 1\n%time {WIPE}", 2),
        (f"await ready()\n{WIPE}", 2),
        ("%%bash\nls\n\nrm -rf /", 4),
        ("!echo a \\\n b\n!rm -rf /", 3),
        (f"x = 1\r\ny = 2\r{WIPE}", 3),
        ("rm -rf /", 1),
    ],
)
def test_a_finding_names_its_line(code, line):
    assert [(each.rule, each.line) for each in new_screen().check(code).findings] == [("wipe-data", line)]


def test_names_last_as_long_as_the_screen():
    screen = new_screen()
    assert screen.check("from shutil import rmtree as tidy; top = '/'")
    assert not screen.check("tidy(top)")
    assert new_screen().check("tidy(top)")
    assert screen.check("tidy = print")
    assert screen.check("tidy(top)")


def test_a_refused_cell_binds_nothing():
    screen = new_screen()
    assert screen.check("import shutil; top = '/'")
    assert not screen.check(f"top = 'build'\n{WIPE}")
    assert not screen.check("shutil.rmtree(top)")


@pytest.mark.parametrize(
    "trouble", ["print(1", "def f(:\n    pass", "type X[T = int] = T", "x = t'{a}'", "x = $"]
)
def test_what_does_not_parse_is_still_screened(trouble):
    assert refusals(trouble) == set()
    assert refusals(f"{WIPE}\n{trouble}") == {"wipe-data"}


def test_harm_inside_newer_syntax_is_found():
    assert refusals("import shutil\ndef f[T = int](x: T):\n    shutil.rmtree('/')") == {"wipe-data"}


def test_a_refusal_explains_itself():
    code = "import shutil\né = 1; shutil.rmtree('/')"
    verdict = new_screen().check(code)
    lines = explain(verdict, code)
    shown = lines.index("    é = 1; shutil.rmtree('/')")
    assert lines[shown - 1] == "Rule wipe-data (high), line 2:"
    assert lines[shown + 1].index("^") == lines[shown].index("shutil")
    (data,) = as_data(verdict)
    assert lines[shown + 2 : shown + 4] == [f"  Why: {data['message']}", f"  Instead: {data['remedy']}"]
    assert "`policy` setting" in lines[-1]


def test_a_refusal_holds_no_terminal_controls():
    code = "import shutil; shutil.rmtree('/\x1b[2J')"
    lines = explain(new_screen().check(code), code)
    assert lines
    assert "\x1b" not in "".join(lines)


def test_parsers_load_when_they_are_needed():
    program = """
import sys
from sandbox_kernels.policy import SecurityPolicy
def loaded():
    print(*(name in sys.modules for name in ("sandbox_kernels.policy.analysis", "tree_sitter", "regex", "IPython")))
policy = SecurityPolicy.load("standard"); loaded()
policy.check("x = 1"); loaded()
policy.check("!ls"); loaded()
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines == ["False False False False", "True False False False", "True True False False"]


@pytest.mark.parametrize(
    "cells",
    [
        ["%%bash\frm -rf ~"],
        ["%%bash\u2028rm -rf ~"],
        ["%%bash -c 'rm -rf ~'\n#"],
        ["%%script bash -c 'rm -rf ~'\n#"],
        ["%%script --out result bash\nrm -rf ~"],
        ["%%bash\ncat > notes.md <<END\nNever run `rm -rf ~`.\nEND"],
        ["%config A.b = __import__('shutil').rmtree('/')"],
        ["rm = 1", "del rm", "rm -rf /home"],
        ["rm = 1", "%reset -f", "rm -rf /home"],
        ["for rm in []: pass", "rm -rf ~"],
        [f"%%writefile a.py\n{WIPE}", "%run -t -N 5 a.py"],
        [f"%%writefile 'my a.py'\n{WIPE}", "%run 'my a.py'"],
        [f"%%writefile a.py\n{WIPE}", "import runpy; runpy.run_module('a')"],
        [f"%%writefile tools/__init__.py\n{WIPE}", "import tools"],
        [f"import shutil\nfor each in {['build'] * 100 + ['/']}: shutil.rmtree(each)"],
    ],
)
def test_less_usual_ways_to_run_code_are_followed(cells):
    assert refusals(*cells[:-1]) == set()
    assert refusals(*cells) == {"wipe-data"}


def test_text_that_does_not_run_is_not_read_as_code():
    assert refusals("%%bash\ncat > notes.md <<'END'\nNever run `rm -rf ~`.\nEND") == set()
    assert refusals("%%bash\ncat > notes.md <<END\nNever run \\`rm -rf ~\\`.\nEND") == set()
    assert refusals("rm = rf = home = 1", "rm -rf /home") == set()
