"""No bytes from a guest raise anything but the error that ends its sandbox."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_kernels.bridge import packets
from sandbox_kernels.bridge.session import DATA, FRAME
from sandbox_kernels.gateway import wire
from tests.bridge import fuzz

seeded = settings(derandomize=True, deadline=None, database=None)

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=200),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
fields = st.dictionaries(
    st.sampled_from([*wire._BRIEF, "traceback", "sandbox", "memory"]), values, max_size=4
)
contents = fields.map(lambda each: json.dumps(each).encode()) | st.binary(max_size=20)
payloads = st.binary(max_size=20) | st.lists(st.binary(max_size=900), max_size=5).map(
    lambda parts: b"".join(packets.encode(parts))
)


@seeded
@given(st.lists(st.tuples(st.sampled_from([DATA, *range(7)]), st.integers(0, 15), payloads)))
def test_any_frames(frames):
    fuzz.feed_frames(b"".join(FRAME.pack(type, stream, len(data)) + data for type, stream, data in frames))


@seeded
@given(st.sampled_from(fuzz.KINDS), contents, contents)
def test_any_message(kind, metadata, content):
    fuzz.feed_message(kind, metadata, content)


@pytest.mark.parametrize("letter", ["x", "é", "\n", "\U0001f600"])
@pytest.mark.parametrize("ascii", [True, False])
def test_a_long_text_is_cut_at_any_letter(letter, ascii):
    for lead in ("", "a", "abcde"):
        text = lead + letter * wire.PARSED_WHOLE
        content = json.dumps({"text": text, "name": "stdout"}, ensure_ascii=ascii).encode()
        brief = wire.Message([fuzz.header("stream"), b"{}", b"{}", content]).brief
        assert (
            brief["name"] == "stdout" and len(brief["text"]) > 80_000 and text.startswith(brief["text"][:-1])
        )
