"""The gateway's filter, fed directly."""

import json

from sandbox_kernels.gateway.outbound import Outbound
from sandbox_kernels.gateway.wire import Message
from sandbox_kernels.settings import Settings

HANDLER = '<img src="data:," onerror="mark()">'


def message(kind, content, *buffers):
    header = json.dumps({"msg_id": "1", "msg_type": kind, "version": "5.3"}).encode()
    body = content if isinstance(content, bytes) else json.dumps(content, ensure_ascii=False).encode()
    return Message([header, b"{}", b"{}", body, *buffers])


def strictly(data):
    """Parses JSON that can be read in only one way."""

    def members(pairs):
        assert len(dict(pairs)) == len(pairs), "a repeated key"
        return dict(pairs)

    return json.loads(data.decode(), object_pairs_hook=members)


class Filter:
    def __init__(self, **settings):
        self.outbound = Outbound(Settings(**settings))

    def send(self, kind, content, *buffers):
        """The one message that clients get, or None."""
        results = self.outbound.filter(message(kind, content, *buffers))
        assert len(results) <= 1
        return results[0] if results else None

    def content(self, kind, content):
        return strictly(self.send(kind, content).parts[3])

    def passes(self, kind, content, *buffers):
        given = message(kind, content, *buffers)
        return self.outbound.filter(given) == [given]

    def show(self, bundle):
        return self.content("display_data", {"data": bundle, "metadata": {}})["data"]

    def html(self, text):
        return self.show({"text/html": text})["text/html"]


def is_framed(html):
    return (
        html.startswith("<div") and html.count('<iframe title="Isolated output" sandbox="allow-scripts"') == 2
    )
