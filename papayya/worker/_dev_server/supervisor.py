"""The process that keeps the embedded server up for as long as anything uses it."""

import contextlib
import ctypes
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from papayya._util.processes import is_running, process_mark
from papayya.worker._dev_server.server_folder import START_SECONDS, ServerFolder, ServerState
from papayya.workflows import search_attributes

IDLE_SECONDS = 10
"""How long the server stays up unused. It is long enough for a script's next command to find it."""

_PRAGMAS = ("journal_mode=WAL", "synchronous=NORMAL")
_DYNAMIC_CONFIG = (
    "history.transferProcessorMaxPollRPS=1000",
    # A closed workflow is deleted only after this has passed, and erasure waits for that.
    'history.transferProcessorUpdateAckInterval="2s"',
    "system.enableEagerWorkflowStart=true",
    "system.forceSearchAttributesCacheRefreshOnRead=false",
    "matching.enableFairness=true",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
)
TUNING = (
    *(f"--sqlite-pragma={pragma}" for pragma in _PRAGMAS),
    *(f"--dynamic-config-value={value}" for value in _DYNAMIC_CONFIG),
    # A search attribute that is added after the start takes some seconds to reach the server's cache.
    *(f"--search-attribute={name}=Keyword" for name in search_attributes.NAMES),
)
TUNING_ENV = {"GOGC": "400"}
_PR_SET_PDEATHSIG = 1


def main() -> None:
    # The server's folder is the working directory, which stays with it if the project is renamed or moved.
    # The first argument only says, in a list of processes, whose supervisor this is.
    folder, binary, place = ServerFolder(Path(), name="."), sys.argv[2], _place()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server = _start(folder, binary, folder.read())
    last_used = time.monotonic()
    try:
        while folder.users.is_dir():
            time.sleep(0.25)
            if (now := _place()) not in (place, None):  # SQLite opens its files by their full paths.
                _stop(server)
                place, server = now, _start(folder, binary, folder.read())
            if _in_use(folder):
                last_used = time.monotonic()
                if server.poll() is not None:
                    server = _start(folder, binary, folder.read())
            elif time.monotonic() - last_used > IDLE_SECONDS and folder.users.is_dir():
                with folder.lock():
                    if not _in_use(folder):
                        _stop(server)
                        folder.write(dataclasses.replace(folder.read(), supervisor=None, server=None))
                        return
    finally:
        _stop(server)


def _place() -> Path | None:
    """Where the server's folder is now, unless it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def _in_use(folder: ServerFolder) -> bool:
    for user in folder.users.glob("[0-9]*"):
        if is_running(user.name):
            return True
        user.unlink(missing_ok=True)
    return False


def _start(folder: ServerFolder, binary: str, wanted: ServerState) -> subprocess.Popen[bytes]:
    for retry in range(3):  # Another project may take a port between our check and the server's bind.
        port, ui_port = (_free_port(0 if retry else port) for port in (wanted.port, wanted.ui_port))
        command = [binary, "server", "start-dev", "--ip", "127.0.0.1", "--log-level", "error", *TUNING]
        command += [f"--port={port}", f"--ui-port={ui_port}", f"--db-filename={folder.database.absolute()}"]
        on_fork = _die_with_parent if sys.platform == "linux" else None
        server = subprocess.Popen(command, env={**TUNING_ENV, **os.environ}, preexec_fn=on_fork)
        if _listens(server, {port, ui_port}):
            folder.write(ServerState(port, ui_port, process_mark(os.getpid()), process_mark(server.pid)))
            return server
        _stop(server)
    sys.exit(1)


def _free_port(wanted: int) -> int:
    with socket.socket() as probe:
        if sys.platform != "win32":
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _listens(server: subprocess.Popen[bytes], ports: set[int]) -> bool:
    """Whether this server, and not some other, has come to listen on the ports."""
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(server.pid)
            family = [process, *process.children(recursive=True)]  # `temporal` may be a wrapper script.
            if ports <= {c.laddr.port for p in family for c in p.net_connections() if c.status == "LISTEN"}:
                return True
        time.sleep(0.03)
    return False


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(2)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
