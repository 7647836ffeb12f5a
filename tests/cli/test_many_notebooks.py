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
def test_each_of_200_submissions_gets_the_right_outcome(terminal):
    expected = {}
    for number in range(200):
        cell, outcome = TROUBLE[number // 8 % len(TROUBLE)] if number % 8 == 0 else ("pass", "ok")
        terminal.notebook(f"in/{number:03}.ipynb", str(number), cell)
        expected[f"in/{number:03}.ipynb"] = outcome
    settings = ["--memory", "200M", "--cell-timeout", 5, "--policy", "strict", "--workspace-mode", "discard"]
    reports = terminal.reports("in", "-o", "out", "-j", 2, *settings, status=1)
    assert {name: report["outcome"] for name, report in reports.items()} == expected
    assert [terminal.outputs(f"out/{number:03}.ipynb")[0] for number in range(200)] == list(
        map(str, range(200))
    )
    assert terminal.sandboxes() == []
