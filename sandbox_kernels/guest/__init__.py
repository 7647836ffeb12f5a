"""All that runs inside a sandbox. It keeps to Python 3.9, the standard library and pyzmq.

The host trusts none of it: once a cell has run, the agent may be anything.
"""
