"""Finds or starts the embedded Temporal server. Each home folder has one, shared by its processes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import psutil
from filelock import FileLock

from papayya._util.processes import is_running, process_mark
from papayya.errors import SetupError
from papayya.worker._dev_server.binary import temporal_binary

START_SECONDS = 60

_supervisors: list[subprocess.Popen[bytes]] = []
"""They are kept because Python warns when a `Popen` is collected while its process runs."""


@dataclass(frozen=True)
class ServerState:
    """What the supervisor writes to the folder. The next server reuses the ports, so links keep working."""

    port: int = 7233
    ui_port: int = 8233
    supervisor: str | None = None
    server: str | None = None

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def ui_url(self) -> str:
        return f"http://127.0.0.1:{self.ui_port}"

    @property
    def supervised(self) -> bool:
        return self.supervisor is not None and is_running(self.supervisor)


class ServerFolder:
    """The server's files. Its lock is held while starting the server and while stopping it."""

    def __init__(self, home: Path, name: str = "temporal") -> None:
        self.path = home / name
        self.users = self.path / "users"
        self.log = self.path / "server.log"
        self.database = self.path / "temporal.db"
        self._state = self.path / "server.json"

    def lock(self) -> FileLock:
        return FileLock(self.path / "server.lock")

    def read(self) -> ServerState:
        """The state of this folder's server. A copied folder has none, whatever its files say."""
        try:
            stored = json.loads(self._state.read_text())
            state = ServerState(*(stored[field.name] for field in fields(ServerState)))
            is_own = stored.get("folder") in (None, self._identity())
        except (FileNotFoundError, ValueError, KeyError):
            return ServerState()
        return state if is_own else ServerState(state.port, state.ui_port)

    def write(self, state: ServerState) -> None:
        draft = self._state.with_suffix(".part")
        draft.write_text(json.dumps({**asdict(state), "folder": self._identity()}))
        draft.replace(self._state)

    def _identity(self) -> list[int]:
        """The folder's device and inode. They survive a rename, and differ in a copy."""
        status = self.path.stat()
        return [status.st_dev, status.st_ino]


def use_server(home: Path) -> ServerState:
    """Start the home's server unless it is up, and keep it up while this process lives. Blocks."""
    folder = ServerFolder(home)
    folder.users.mkdir(parents=True, exist_ok=True)
    with folder.lock():
        state = folder.read()
        if state.supervisor is None:  # In a copied folder, these are the users of the original's server.
            for user in folder.users.iterdir():
                user.unlink(missing_ok=True)
        (folder.users / str(process_mark(os.getpid()))).touch()
        if state.supervised:
            return state
        if state.server is not None and is_running(state.server):  # Its supervisor was killed.
            with contextlib.suppress(psutil.Error):
                orphan = psutil.Process(int(state.server.partition("-")[0]))
                orphan.kill()
                orphan.wait(5)
        return _start(folder)


def _start(folder: ServerFolder) -> ServerState:
    package_parent = str(Path(__file__).parents[3])
    launch = f"import sys; sys.path.append({package_parent!r}); "
    launch += "from papayya.worker._dev_server.supervisor import main; main()"
    command = [sys.executable, "-c", launch, str(folder.path.parent), temporal_binary()]
    with folder.log.open("wb") as log:
        supervisor = subprocess.Popen(
            command, cwd=folder.path, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    _supervisors.append(supervisor)
    deadline = time.monotonic() + START_SECONDS
    while supervisor.poll() is None and time.monotonic() < deadline:
        if (state := folder.read()).supervised:
            return state
        time.sleep(0.02)
    supervisor.terminate()
    said = folder.log.read_text(errors="replace").strip().rpartition("\n")[2][:300] or "it gave no reason"
    raise SetupError(
        f"The embedded Temporal server did not start ({said}). See {folder.log}, "
        "or set TEMPORAL_ADDRESS to use another server."
    )
