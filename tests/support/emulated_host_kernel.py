"""A small Jupyter kernel that runs Python cells. Under two layers of emulation, ipykernel takes minutes to start."""

import contextlib
import hmac
import io
import json
import os
import sys

import zmq

DELIMITER = b"<IDS|MSG>"
KINDS = {"shell": zmq.ROUTER, "control": zmq.ROUTER, "stdin": zmq.ROUTER, "iopub": zmq.XPUB}
INFO = {"status": "ok", "protocol_version": "5.3", "language_info": {"name": "python"}}


def main(connection_file):
    with open(connection_file) as file:
        config = json.load(file)
    context, variables = zmq.Context(), {}
    sockets = {name: context.socket(kind) for name, kind in KINDS.items()}
    for name, socket in sockets.items():
        socket.bind(f"tcp://{config['ip']}:{config[f'{name}_port']}")
    sockets["iopub"].recv()  # The subscription: what is published before it is lost.

    def send(socket, kind, content, route=()):
        header = parent | {"msg_id": os.urandom(8).hex(), "msg_type": kind, "session": "kernel"}
        parts = [json.dumps(part).encode() for part in (header, parent, {}, content)]
        signature = hmac.digest(config["key"].encode(), b"".join(parts), "sha256").hex().encode()
        socket.send_multipart([*route, DELIMITER, signature, *parts])

    def execute(code):
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, variables)
        except Exception as error:
            return {"status": "error", "ename": type(error).__name__, "evalue": str(error), "traceback": []}
        send(sockets["iopub"], "stream", {"name": "stdout", "text": printed.getvalue()})
        return {"status": "ok"}

    while True:
        for socket in zmq.select([sockets["shell"], sockets["control"]], [], [])[0]:
            frames = socket.recv_multipart()
            start = frames.index(DELIMITER)
            parent, _, _, request = map(json.loads, frames[start + 2 : start + 6])
            kind = parent["msg_type"].removesuffix("_request")
            send(sockets["iopub"], "status", {"execution_state": "busy"})
            reply = execute(request["code"]) if kind == "execute" else INFO
            send(socket, f"{kind}_reply", reply, frames[:start])
            send(sockets["iopub"], "status", {"execution_state": "idle"})


if __name__ == "__main__":
    main(sys.argv[1])
