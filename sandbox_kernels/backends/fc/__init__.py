"""The parts of the firecracker backend.

programs  the user's binaries, and their versions
files     what the VMM may read and write
api       its control socket, and what is said there
"""
