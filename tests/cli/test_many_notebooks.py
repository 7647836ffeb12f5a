import pytest

from tests.cli.terminal import CRASH, ENDLESS, GREEDY, REFUSED

TROUBLE = [
    (ENDLESS, "timeout"),
    (GREEDY, "memory"),
    (CRASH, "failed"),
    (REFUSED, "refused"),
    ("1 / 0", "failed"),
]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [40, pytest.param(200, marks=pytest.mark.thorough)])
def test_each_submission_gets_the_right_outcome(terminal, count):
    expected = {}
    for number in range(count):
        cell, outcome = TROUBLE[number // 8 % len(TROUBLE)] if number % 8 == 0 else ("pass", "ok")
        terminal.notebook(f"in/{number:03}.ipynb", str(number), cell)
        expected[f"in/{number:03}.ipynb"] = outcome
    settings = ["--memory", "200M", "--cell-timeout", 5, "--policy", "strict", "--workspace-mode", "discard"]
    reports = terminal.reports("in", "-o", "out", "-j", 2, *settings, status=1)
    assert {name: report["outcome"] for name, report in reports.items()} == expected
    assert [terminal.outputs(f"out/{number:03}.ipynb")[0] for number in range(count)] == list(
        map(str, range(count))
    )
    assert terminal.sandboxes() == []
