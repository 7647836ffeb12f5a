"""Cells that a test of `AsyncSandbox` acts on while they run."""

import asyncio


async def until_it_prints(box, code):
    """Give the task of a cell that has printed. The sandbox's own notices, on stderr, can precede its start."""
    printed = asyncio.Event()

    def watch(output):
        if output.get("name") == "stdout":
            printed.set()

    cell = asyncio.create_task(box.run(code, on_output=watch))
    await printed.wait()
    return cell
