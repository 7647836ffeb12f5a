"""The file methods, against a real guest and against one that lies."""

import asyncio
import io
import json
import os
import socket

import pytest

from sandbox_kernels import SandboxError
from sandbox_kernels.client.api import transfer


def test_bytes_go_both_ways_unchanged(box):
    data = os.urandom(5_000_001)
    box.write_file("both/deep/é 'x'.bin", io.BytesIO(data))
    assert box.run("""len(open("both/deep/é 'x'.bin", "rb").read())""").result == "5000001"
    assert box.read_file("both/deep/é 'x'.bin") == data
    box.read_file("both/deep/é 'x'.bin", offset=10, size=2_000_000, to=(part := io.BytesIO()))
    assert part.getvalue() == data[10:2_000_010]
    box.write_file("both/empty", b"")
    box.write_file("both/text", "é\r\n")
    assert (box.read_file("both/empty"), box.read_file("both/text")) == (b"", "é\r\n".encode())
    assert [(each.path, each.size, each.is_dir) for each in box.list_files("both", recursive=True)] == [
        ("both/deep", 0, True),
        ("both/deep/é 'x'.bin", 5_000_001, False),
        ("both/empty", 0, False),
        ("both/text", 4, False),
    ]
    assert "both" in [each.path for each in box.list_files()]


def test_a_name_that_is_not_utf8_can_be_listed_and_read(box):
    box.run(r"import os; os.mkdir('odd'); open(b'odd/\xff', 'w').write('x')")
    assert [box.read_file(each.path) for each in box.list_files("odd")] == [b"x"]


def test_errors_are_those_of_open(box):
    box.run("import os; os.mkfifo('fifo'); os.makedirs('folder')")
    with pytest.raises(FileNotFoundError, match="missing"):
        box.read_file("missing")
    with pytest.raises(IsADirectoryError):
        box.write_file("folder", b"x" * 3_000_000)
    with pytest.raises(NotADirectoryError):
        box.list_files("fifo")
    for special in ("fifo", "/dev/zero"):
        with pytest.raises(OSError, match="Not a regular file"):
            box.read_file(special)
    with pytest.raises(PermissionError):
        box.read_file("/proc/self/environ")
    with pytest.raises(ValueError, match="NUL"):
        box.read_file("a\0b")


def test_neither_a_path_nor_a_link_leads_to_the_host(box, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("the host's")
    box.run(f"import os; os.symlink({str(canary)!r}, 'link'); os.symlink('.', 'loop')")
    for path in (canary, "link", "../" * 10 + str(canary)):
        with pytest.raises(FileNotFoundError):
            box.read_file(path)
    box.write_file("link", "the guest's")
    assert (box.read_file(canary), canary.read_text()) == (b"the guest's", "the host's")
    assert not any(each.path.startswith("loop/") for each in box.list_files(recursive=True))


def test_a_write_that_breaks_off_leaves_the_old_file(box):
    class Failing(io.BytesIO):
        def read(self, size):
            return super().read(size) or 1 / 0

    box.write_file("kept", "old")
    with pytest.raises(ZeroDivisionError):
        box.write_file("kept", Failing(b"new"))
    assert box.read_file("kept") == b"old"


def test_a_large_file_needs_a_size(box):
    box.run("open('sparse', 'w').truncate(21 << 20)")
    with pytest.raises(SandboxError, match=r"21M.*`max_output`"):
        box.read_file("sparse")
    assert len(box.read_file("sparse", size=1 << 30)) == 21 << 20


def test_files_move_while_a_cell_runs(box):
    code = "import os, time\nprint('waiting', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    assert box.run(code, timeout=60, on_output=lambda output: box.write_file("go", "")).ok


def listing(*rows):
    body = json.dumps(rows).encode()
    return b'{"size": %d}\n' % len(body) + body


@pytest.mark.parametrize(
    ("op", "answer", "words"),
    [
        ("read", b'{"size": 11}\n' + b"x" * 11, "more than was asked"),
        ("read", b'{"size": -1}\n', "no sense"),
        ("read", b"[" * 50_000 + b"\n", "no sense"),
        ("read", b"x" * 100_000, "broke off"),
        ("read", b'{"size": 5}\nab', "stalled"),
        ("list", b'{"size": 1000000000}\n', "too many"),
        ("list", listing(["../up", 1, False]), "no sense"),
        ("list", listing(["/top", 1, False]), "no sense"),
        ("list", listing(["name", "1", False]), "no sense"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_guest_gets_an_error(op, answer, words, monkeypatch):
    monkeypatch.setattr(transfer, "SILENCE", 0.05 if words == "stalled" else 60)
    ours, theirs = socket.socketpair()

    def connect(service):
        return asyncio.open_connection(sock=ours)

    with ours, theirs, pytest.raises(SandboxError, match=words):
        theirs.sendall(answer)
        if op == "read":
            asyncio.run(transfer.read(connect, "file", io.BytesIO(), 0, 10, None))
        else:
            asyncio.run(transfer.list_entries(connect, ".", False))
