"""Two links joined by a socket pair, with a loop of their own."""

import os
import select
import socket
import threading

import pytest

from sandbox_kernels.bridge.link import CHANNELS, Link
from sandbox_kernels.bridge.session import WINDOW
from sandbox_kernels.bridge.splices import MAX_SPLICES


class End:
    def __init__(self, wire, host):
        wire.setblocking(False)
        self.wire, self.watched, self.accepted = wire, {}, []
        limits = dict.fromkeys(CHANNELS, 100)
        self.link = Link(
            wire.recv,
            wire.send,
            host=host,
            token=bytes(16),
            limits=limits,
            watch=self.watch,
            accept=self.accept,
        )

    def watch(self, descriptor, read, write):
        self.watched[descriptor] = read, write

    def accept(self, kind):
        if kind != "known":
            return None
        near, far = socket.socketpair()
        self.accepted.append(far)
        return near

    def open(self, kind="known"):
        near, far = socket.socketpair()
        self.link.splices.open(kind, near)
        return far

    def step(self):
        self.link.flush()
        reading = [descriptor for descriptor, (read, _) in self.watched.items() if read]
        ready, _, _ = select.select([self.wire, *reading], [], [], 0)
        for each in ready:
            self.link.receive() if each is self.wire else self.link.splices.pump(each)
        self.link.flush()
        return bool(ready)


@pytest.fixture
def ends():
    wires = socket.socketpair()
    return End(wires[0], True), End(wires[1], False)


def settle(ends):
    while [end for end in ends if end.step()]:
        pass


def test_much_data_and_a_half_close_cross_whole(ends):
    host, guest = ends
    near, data, received = host.open(), os.urandom(5 * WINDOW), []
    settle(ends)
    [far] = guest.accepted
    threads = [
        threading.Thread(target=lambda: (near.sendall(data), near.shutdown(socket.SHUT_WR))),
        threading.Thread(target=lambda: received.append(far.makefile("rb").read())),
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        settle(ends)
    assert received == [data]
    far.sendall(b"answer")
    far.close()
    settle(ends)
    assert near.makefile("rb").read() == b"answer"
    assert not any(map(any, [*host.watched.values(), *guest.watched.values()]))


def test_a_reader_that_stalls_stops_the_writer(ends):
    near, sent = ends[1].open(), 0
    near.setblocking(False)
    with pytest.raises(BlockingIOError):
        while sent < 50 * WINDOW:
            sent += near.send(bytes(65536))
            settle(ends)
    assert sent < 3 * WINDOW


def test_an_unknown_kind_is_closed_at_once(ends):
    near = ends[1].open("unknown")
    settle(ends)
    assert near.recv(1) == b""


def test_their_number_is_bounded(ends):
    opened = [ends[1].open() for _ in range(MAX_SPLICES + 1)]
    settle(ends)
    assert (len(ends[0].accepted), opened[-1].recv(1)) == (MAX_SPLICES, b"")
