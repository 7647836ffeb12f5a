"""The trusted path: one host process for each kernel, between its clients and its sandbox.

A client's message takes this way in, and the kernel's answer the same way back:

    clients     the five ZMQ sockets; with `wire`, verifies and signs
    admission   which messages may pass, and what code they carry
    relay       screens and audits, forwards, and routes answers back
    scheduler   one `cell` at a time for each subshell, within the `budget` for output
    sandbox     the backend's instance and the bridge to it

`gateway` ties these to a kernel's life, which the control `endpoint` or a `direct` launch drives.
"""
