"""Real servers for the tests: Temporal, Postgres with pgvector, and PgBouncer."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from filelock import FileLock

from papayya._util.threads import shared_loop
from papayya.worker._dev_server.binary import temporal_binary
from papayya.worker._dev_server.supervisor import TUNING, TUNING_ENV

# Not under the home folder: Postgres refuses to run as root, and another user must be able to read it.
TOOLS = Path(tempfile.gettempdir()) / f"papayya-test-tools-{os.getuid()}"
FULL_SIZE = bool(os.environ.get("SOAK"))
UNPRIVILEGED = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.getuid() == 0 else {}


def until(condition, what="the condition", seconds=90):
    """Wait for a condition, and return its value. The limit only stops a broken test from hanging."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {what}"
        time.sleep(min(0.02 + waited / 20, 0.2))  # Looking takes CPU time from the processes under test.
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def conda_programs(name, *packages):
    """The bin folder of these conda-forge packages, installed once; `None` without conda."""
    prefix, ready = TOOLS / name, TOOLS / f"{name}.ready"
    TOOLS.mkdir(exist_ok=True)
    with FileLock(TOOLS / f"{name}.lock"):
        if not ready.exists():
            tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if tool is None:
                return None
            shutil.rmtree(prefix, ignore_errors=True)
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            subprocess.run([tool, "create", "--prefix", prefix, *options, *packages], check=True)
            ready.touch()
    return prefix / "bin"


def postgres_programs():
    """conda-forge's Postgres, else one installed on this machine, else `None`."""
    installed = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    fallback = next((Path(initdb).resolve().parent for initdb in installed if initdb), None)
    return conda_programs("postgres", "postgresql", "pgvector") or fallback


def pgbouncer_program():
    """The PgBouncer on this machine, or `None`. conda-forge has none, so `.ci/run` installs Debian's."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class Temporal:
    """The dev server, with these options or else those of the embedded one."""

    listens_on = "127.0.0.1"

    def __init__(self, folder, *options):
        self.folder, self.options = folder, options
        self.address = f"127.0.0.1:{free_port()}"
        self.start()

    def start(self):
        """Start the server and wait for it. If it exits, as when a port is taken, start it again."""

        def answers():
            if self.process.poll() is not None:
                self._launch()
            return self.cli("workflow", "count", check=False).returncode == 0

        self._launch()
        until(answers, "Temporal to start")

    def _launch(self):
        command = [temporal_binary(), "server", "start-dev", "--headless", "--ip", self.listens_on]
        command += ["--port", self.address.partition(":")[2], "--db-filename", self.folder / "temporal.db"]
        command += [*self.options, "--sqlite-pragma=journal_mode=WAL"] if self.options else TUNING
        # Several servers share the cores, and each takes a fifth less CPU time on one thread.
        env = {**os.environ, **TUNING_ENV, "GOMAXPROCS": "1"}
        with (self.folder / "temporal.log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def cli(self, *arguments, check=True):
        command = [temporal_binary(), *arguments, "--address", self.address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result


class Distance:
    """A proxy to a port on loopback that adds `round_trip` seconds of latency, until it is `cut`."""

    def __init__(self, port, round_trip):
        self._target, self.round_trip, self._writers = port, round_trip, []
        self._background = shared_loop("distance")
        self._server = self._background.submit(asyncio.start_server(self._serve, "127.0.0.1", 0)).result()
        self.port = self._server.sockets[0].getsockname()[1]

    def cut(self):
        for each in (self._server, *self._writers):
            self._background.loop.call_soon_threadsafe(each.close)

    async def _serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        later = asyncio.get_running_loop().call_later
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                later(self.round_trip / 2, lambda data=data: writer.is_closing() or writer.write(data))
        later(self.round_trip / 2, writer.close)


class Firewall:
    """A proxy to a port on loopback that can stop forwarding, and tell neither side."""

    def __init__(self, port):
        self._target, self._links = port, []
        self.is_down = False
        """While this is set, new connections are dropped too."""
        self.drop_at = self.drop_after = None
        """The first connection that sends these bytes is dropped, just before or after they go through."""
        self.sent = []
        """What the clients have sent, with an entry for each round trip."""
        self._background = shared_loop("distance")
        self._server = self._background.submit(asyncio.start_server(self._serve, "127.0.0.1", 0)).result()
        self.port = self._server.sockets[0].getsockname()[1]

    def drop(self):
        """Drop the connections that are open."""
        for link in self._links:
            link.is_dropped = True

    def close(self):
        for each in (self._server, *(writer for link in self._links for writer in link.writers)):
            self._background.loop.call_soon_threadsafe(each.close)

    async def _serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        link = SimpleNamespace(is_dropped=self.is_down, writers=(writer, far_writer), has_answer=True)
        self._links.append(link)
        await asyncio.gather(self._carry(link, reader, far_writer), self._carry(link, far_reader, writer))

    async def _carry(self, link, reader, writer):
        is_from_client = writer is link.writers[1]
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if is_from_client and self.drop_at and self.drop_at in data:
                    link.is_dropped, self.drop_at = True, None
                if link.is_dropped:
                    continue
                if is_from_client:
                    self.sent.append(data if link.has_answer else self.sent.pop() + data)
                link.has_answer = not is_from_client
                writer.write(data)
                if is_from_client and self.drop_after and self.drop_after in data:
                    link.is_dropped, self.drop_after = True, None
        if not link.is_dropped:
            writer.close()


class PgBouncer:
    """PgBouncer in front of every database of a server. But for `settings`, it has its stock settings."""

    def __init__(self, program, postgres, mode, **settings):
        self.port, self._target = free_port(), postgres.port
        self.folder = Path(tempfile.mkdtemp(prefix="papayya-pgbouncer-"))
        self.folder.chmod(0o755)
        (self.folder / "users").write_text('"papayya" "not-for-printing"\n')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        settings |= {"pool_mode": mode, "auth_type": "scram-sha-256", "auth_file": self.folder / "users"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [program, self.folder / "pgbouncer.ini"], stderr=log, **UNPRIVILEGED
            )
        until(self._is_up, "PgBouncer to start")

    def _is_up(self):
        log = (self.folder / "log").read_text()
        assert self.process.poll() is None, log
        return "process up" in log

    def url(self, direct):
        return direct.replace(f":{self._target}/", f":{self.port}/")

    def remove(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class Postgres:
    def __init__(self, programs, configure=lambda folder: ""):
        """`configure` may change the files in the server's folder, and returns more options for it."""
        self.programs, self.port = programs, free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="papayya-postgres-"))
        if UNPRIVILEGED:
            shutil.chown(self.folder, "nobody")
        self._databases = 0
        self._run("initdb", "-D", self.folder, "-U", "papayya", "-A", "trust", "-E", "UTF8", "--no-sync")
        self._options = configure(self.folder)
        self.start()

    def start(self):
        settings = f"-h 127.0.0.1 -p {self.port} -k '' -c max_connections=400 -c fsync=off {self._options}"
        self._run("pg_ctl", "start", "-w", "-D", self.folder, "-l", self.folder / "log", "-o", settings)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-D", self.folder, "-m", "immediate")

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def new_database(self):
        self._databases += 1
        self.sql("postgres", f"CREATE DATABASE test{self._databases}")
        return f"postgresql://papayya:not-for-printing@127.0.0.1:{self.port}/test{self._databases}"

    def sql(self, database, statement):
        return self._run(
            "psql", "-h", "127.0.0.1", "-p", str(self.port), "-U", "papayya", "-c", statement, database
        )

    def dump(self, url):
        return self._run("pg_dump", url)

    def load(self, url, dump):
        self._run("psql", "--set", "ON_ERROR_STOP=1", url, input=dump)

    def _run(self, program, *arguments, input=None):
        command = [self.programs / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, input=input, capture_output=True, text=True, **UNPRIVILEGED
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout
