"""A user's project folder, and the processes that they would start in it."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path
from unittest import mock

from servers import until

import papayya

HEADER = """\
import asyncio, os, sys, time
import papayya
from papayya import agent, llm, step
from effects import await_gate, did, die_once, wait_for
"""


class Process(subprocess.Popen):
    def __init__(self, command, folder, env):
        self.log = folder / f"process-{uuid.uuid4().hex[:6]}.log"
        with self.log.open("w") as log:
            super().__init__(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @property
    def output(self):
        return self.log.read_text()

    def finish(self, expect=0):
        assert self.wait(200) == expect, self.output
        return self.output

    def crash(self):
        self.kill()
        self.wait()


class Project:
    def __init__(self, folder, temporal=None, database_url=None):
        self.folder, self.temporal = folder, temporal
        self.queue = f"queue-{uuid.uuid4().hex[:8]}"
        self.settings = {"PAPAYYA_HOME": str(folder / ".papayya")}
        if temporal:
            self.settings.update(TEMPORAL_ADDRESS=temporal.address, PAPAYYA_TASK_QUEUE=self.queue)
        if database_url:
            self.settings["PAPAYYA_DATABASE_URL"] = database_url
        self.id = f"item-{uuid.uuid4().hex[:8]}"
        """An id for the test's item, which programs find in `ID`."""
        self.processes = []

    def env(self, **more):
        here = str(Path(__file__).parent)
        return {**os.environ, **self.settings, "PYTHONPATH": here, "PYTHONDONTWRITEBYTECODE": "1", **more}

    @property
    def client(self):
        with mock.patch.dict(os.environ, self.settings):
            return papayya.Papayya()

    def write(self, source, name="app.py"):
        (self.folder / name).write_text(f"{HEADER}ID = {self.id!r}\n{textwrap.dedent(source)}")

    def start(self, *arguments, **env):
        self.processes.append(Process([sys.executable, "-u", *arguments], self.folder, self.env(**env)))
        return self.processes[-1]

    def python(self, name="app.py", *arguments, expect=0, **env):
        return self.start(name, *arguments, **env).finish(expect)

    def worker(self, *arguments, **env):
        process = self.start("-m", "papayya", "worker", "app.py", *arguments, **env)
        until(lambda: "Ready" in process.output or process.poll() is not None, "the worker to start")
        assert process.poll() is None, process.output
        return process

    def cli(self, *arguments, expect=0, input="", **env):
        result = subprocess.run(
            [sys.executable, "-m", "papayya", *arguments],
            cwd=self.folder,
            env=self.env(**env),
            input=input,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert result.returncode == expect, result.stdout + result.stderr
        return result

    def refusal(self, *arguments, **env):
        """The one line that a command fails with."""
        [line] = self.cli(*arguments, expect=1, **env).stderr.splitlines()
        return line

    @property
    def effects(self):
        log = self.folder / "effects.log"
        return log.read_text().splitlines() if log.exists() else []

    def wait_for(self, effect, times=1):
        until(lambda: self.effects.count(effect) >= times, f"{effect!r} to happen")

    def open(self, gate):
        (self.folder / f"{gate}.open").touch()

    def wait_until(self, id, **fields):
        """The item's record, once each field has this value or contains this text."""

        def matching():
            record = self.client.items.get(id)
            return all(wanted in (record[name] or "") for name, wanted in fields.items()) and record

        return until(matching, f"item {id} to have {fields}")

    def handle(self, id, action):
        """The result of `action(workflow handle)`."""

        async def act():
            return await action((await self.client.temporal()).get_workflow_handle(id))

        return asyncio.run(act())

    def query(self, id):
        return self.handle(id, lambda handle: handle.query("status"))

    def history(self, id):
        """The workflow's latest run as Temporal's CLI shows it, payloads decoded."""
        shown = self.temporal.cli("workflow", "show", "--workflow-id", id, "--detailed")
        return shown.stdout

    def jsonl(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().split("\n") if line]

    def close(self):
        for process in self.processes:
            process.crash()
            print(f"--- {process.args[2:]}\n{process.output[-3000:]}")
