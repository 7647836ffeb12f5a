"""What each exec stream runs: it hands its input and output to the holder, and stays while they are in use."""

import socket
import time

with socket.socket(socket.AF_UNIX) as holder:
    give_up = time.monotonic() + 30
    while holder.connect_ex("\0sandbox-holder") and time.monotonic() < give_up:
        time.sleep(0.02)
    socket.send_fds(holder, [b"."], [0, 1])
    holder.recv(1)
