"""The layer beneath the bridge, with no cluster."""

import random
import struct

import pytest

from sandbox_kernels.bridge.resume import WINDOW, Resumable, ResumeError


@pytest.mark.parametrize("seed", range(8))
def test_both_streams_arrive_once_and_in_order_over_connections_that_break(seed):
    chance = random.Random(seed)
    ends, wires = (Resumable(), Resumable()), (bytearray(), bytearray())
    texts = [chance.randbytes(3 * WINDOW) for _ in ends]
    written, read, cuts = [0, 0], (bytearray(), bytearray()), 0
    while any(end.their_status is None or end.arrived for end in ends):
        side, size = chance.randrange(2), chance.choice((1, 13, 5000, 300_000))
        end, step = ends[side], chance.random()
        if step < 0.25:
            end.write(data := texts[side][written[side] :][: min(size, end.room)])
            written[side] += len(data)
            end.status = 7 + side if written[side] == len(texts[side]) else None
        elif step < 0.55:
            wires[side].extend(end.outgoing())
        elif step < 0.8:
            end.feed(bytes(wires[1 - side][:size]))
            del wires[1 - side][:size]
        elif step < 0.995:
            read[side].extend(data := end.arrived[:size])
            end.taken(len(data))
        else:
            cuts += 1
            for each, wire in zip(ends, wires, strict=True):
                wire.clear()
                each.reconnected()
        assert len(end.arrived) <= WINDOW
    is_whole = [read[1], read[0]] == texts
    assert is_whole and cuts and [end.their_status for end in ends] == [8, 7]


def _frame(kind, offset, number, data=b""):
    return struct.pack(">BQI", kind, offset, number) + data


@pytest.mark.parametrize(
    "frames",
    [
        lambda: _frame(9, 0, 0),
        lambda: _frame(1, 0, 1 << 31),
        lambda: _frame(1, 5, 1, b"x"),
        lambda: _frame(2, 1, 0),
        lambda: _frame(3, 4, 0),
        lambda: b"".join(_frame(1, at, 1 << 16, bytes(1 << 16)) for at in range(0, WINDOW + 1, 1 << 16)),
    ],
    ids=["unknown kind", "huge", "gap", "acknowledges too much", "ends elsewhere", "past the window"],
)
def test_a_frame_that_does_not_fit_is_refused(frames):
    with pytest.raises(ResumeError):
        Resumable().feed(frames())
