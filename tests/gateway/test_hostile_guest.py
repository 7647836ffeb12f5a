"""The guest agent is replaced by one that misbehaves. Only its own sandbox may suffer."""

import re
from pathlib import Path

import pytest
import zmq

from sandbox_kernels.bridge.session import WINDOW
from sandbox_kernels.bridge.splices import MAX_SPLICES
from tests.support import hostile_agent
from tests.support.kernel import Kernel, eventually

MEMORY_BOUND = 400 << 20

SITE = f"""
import runpy, sys
if "sandbox_kernels.gateway" in sys.orig_argv:
    runpy.run_path({hostile_agent.__file__!r})["install"]()
"""


def peak_memory(kernel):
    status = Path(f"/proc/{kernel.status()['pid']}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("neighbour")) as kernel:
        yield kernel


@pytest.fixture
def hostile(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SITE)
    return lambda **settings: start(environ={"PYTHONPATH": str(tmp_path / "site")}, policy="off", **settings)


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        ("oversized_frame", "an oversized frame"),
        ("unknown_frame", "a frame of unknown type"),
        ("truncated_frame", "ended unexpectedly"),
        ("beyond_its_credit", "more credit than was used"),
        ("endless_message", "a message of 17179869180 bytes"),
        ("endless_streams", "too many streams"),
        ("not_json", "not JSON"),
        ("deep_json", "not JSON"),
        ("forged_replies", "nobody had asked for"),
        ("endless_reports", "nobody had asked for"),
    ],
)
def test_a_broken_protocol_ends_that_sandbox_alone(hostile, neighbour, misdeed, words):
    kernel = hostile()
    assert kernel.value("1 + 1") == 2  # The control: this agent works until it misbehaves.
    request = kernel.send(f"# misdeed: {misdeed}")
    assert neighbour.value("2 + 2") == 4
    result = kernel.collect(request)
    assert result.ename == "SandboxDied" and words in result.evalue
    assert peak_memory(kernel) < MEMORY_BOUND


@pytest.mark.slow
@pytest.mark.parametrize("misdeed", ["silence", "flood"])
def test_a_timeout_needs_no_help_from_the_guest(hostile, neighbour, misdeed):
    kernel = hostile(cell_timeout=0.5, max_output="1M")
    request = kernel.send(f"# misdeed: {misdeed}")
    assert neighbour.value("2 + 2") == 4
    result = kernel.collect(request)
    assert result.ename == "CellTimeout" and "the sandbox was killed" in result.evalue
    assert len(result.stdout) <= 1 << 20 and peak_memory(kernel) < MEMORY_BOUND
    assert eventually(lambda: not kernel.manager.is_alive())


def test_a_guest_cannot_answer_for_a_cell_that_it_has_not_been_given(hostile):
    kernel = hostile()
    first, second = kernel.send("# misdeed: forged_parent"), kernel.send("print('real')")
    assert kernel.collect(first).status == "ok"
    result = kernel.collect(second)
    assert (result.stdout, result.states, "forged" in result.content) == ("real\n", ["busy", "idle"], False)


def test_a_guests_last_words_stay_text(hostile):
    traceback = "\n".join(hostile().run("# misdeed: escapes").content["traceback"][:-1])
    assert "before \\x1b]0;title\\x07\nafter" in traceback


@pytest.mark.slow
def test_the_largest_lawful_messages_stay_within_the_memory_bound(hostile):
    kernel = hostile()
    socket = kernel.client.shell_channel.socket
    kernel.send("# misdeed: swell")
    assert socket.poll(kernel.patience * 1000)  # Not parsed here, where it would take gigabytes.
    assert b'"status":"ok"' in socket.recv_multipart()[-1][:20]
    full_side_streams = MAX_SPLICES * WINDOW * 5 // 4
    assert hostile_agent.LARGE < peak_memory(kernel) < MEMORY_BOUND - full_side_streams


@pytest.mark.slow
def test_a_client_that_stops_reading_costs_the_others_nothing(start):
    kernel = start(max_output="unlimited")
    with zmq.Context() as context, context.socket(zmq.SUB) as stalled:
        stalled.linger, stalled.rcvhwm = 0, 1
        stalled.subscribe(b"")
        stalled.connect(f"tcp://127.0.0.1:{kernel.manager.iopub_port}")
        assert stalled.poll(kernel.patience * 1000)
        result = kernel.run("for _ in range(64): display({'text/plain': 'x' * (1 << 20)}, raw=True)")
        assert (len(result.of_type("display_data")), result.states) == (64, ["busy", "idle"])
        held = sum(len(stalled.recv_multipart()[-1]) for _ in iter(lambda: stalled.poll(0), 0))
    assert held < 48 << 20  # The rest was dropped, not kept for it.
