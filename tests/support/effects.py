"""For the programs under test: an outside record of what ran, and gates that the test opens."""

import asyncio
import os
import time
from pathlib import Path


def did(what):
    with Path("effects.log").open("a") as log:
        log.write(f"{what}\n")
    return what


def wait_for(gate):
    while not Path(f"{gate}.open").exists():
        time.sleep(0.05)


async def await_gate(gate):
    while not Path(f"{gate}.open").exists():
        await asyncio.sleep(0.05)


def die_once(name="death"):
    """`kill -9` this process, the first time that any process gets here."""
    if not Path(f"{name}.done").exists():
        Path(f"{name}.done").touch()
        os.kill(os.getpid(), 9)
