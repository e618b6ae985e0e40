"""A user's project folder, and the processes that they would start in it."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import signal
import sqlite3
import textwrap
import threading
import uuid
from pathlib import Path

import psutil
import pytest
from processes import Process
from servers import until

import papayya
from papayya._statuses import FINISHED
from papayya.errors import NotFound

HEADER = """\
import asyncio, os, sys, time
import papayya
from papayya import Agent, agent, guardrail, llm, step, tool
from effects import await_gate, did, die_once, wait_for
"""

_environment_lock = threading.Lock()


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
        self.cold = False
        """Set it where a test is about what a new interpreter has, or has not, imported."""

    def env(self, **more):
        here = str(Path(__file__).parent)
        return {**os.environ, **self.settings, "PYTHONPATH": here, "PYTHONDONTWRITEBYTECODE": "1", **more}

    def set_env(self, patch):
        for name, value in self.settings.items():
            patch.setenv(name, value)

    @property
    def client(self):
        # `mock.patch.dict` empties the environment as it restores it, and other threads may be reading it.
        with _environment_lock, pytest.MonkeyPatch.context() as patch:
            self.set_env(patch)
            return papayya.Papayya()

    def write(self, source, name="app.py"):
        (self.folder / name).write_text(f"{HEADER}ID = {self.id!r}\n{textwrap.dedent(source)}")

    def start(self, *arguments, **env):
        self.processes.append(Process(arguments, self.folder, self.env(**env), cold=self.cold))
        return self.processes[-1]

    def python(self, name="app.py", *arguments, expect=0, **env):
        return self.start(name, *arguments, **env).finish(expect)

    def worker(self, *arguments, **env):
        return self.workers(1, *arguments, **env)[0]

    def workers(self, count, *arguments, **env):
        started = [self.start("-m", "papayya", "worker", "app.py", *arguments, **env) for _ in range(count)]
        until(
            lambda: all("Ready" in p.output or p.poll() is not None for p in started), "the workers to start"
        )
        for process in started:
            assert process.poll() is None, process.output
        return started

    def listening(self, *arguments, **env):
        """`papayya serve` or `papayya ui`, once it is ready. Its address is in `url`."""
        process = self.start("-m", "papayya", *arguments, "--port", "0", **env)
        until(lambda: "Ready" in process.output or process.poll() is not None, "the server to start")
        assert process.poll() is None, process.output
        port = re.search(r"(?:API|Dashboard): +http://\S+:(\d+)", process.output)[1]
        process.url = f"http://127.0.0.1:{port}"
        return process

    def cli(self, *arguments, expect=0, input="", **env):
        command = ("-m", "papayya", *arguments)
        process = Process(command, self.folder, self.env(**env), cold=self.cold, input=input, split=True)
        self.processes.append(process)
        process.finish(expect)
        return process

    def refusal(self, *arguments, **env):
        """The one line that a command fails with."""
        [line] = self.cli(*arguments, expect=1, **env).stderr.splitlines()
        return line

    @property
    def effects(self):
        log = self.folder / "effects.log"
        return log.read_text().splitlines() if log.exists() else []

    def freeze(self, process):
        """Suspend a process with SIGSTOP. Send it SIGCONT to let it go on.

        A process that is suspended in the middle of a write keeps SQLite locked for everyone. So the test
        holds the write lock itself until the process is suspended.
        """
        with contextlib.ExitStack() as stack:
            if "PAPAYYA_DATABASE_URL" not in self.settings:
                ledger = sqlite3.connect(self.folder / ".papayya/papayya.db", timeout=90)
                stack.enter_context(contextlib.closing(ledger)).execute("BEGIN IMMEDIATE")
            process.send_signal(signal.SIGSTOP)
            until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, "it to stop")

    def wait_for(self, effect, times=1):
        until(lambda: self.effects.count(effect) >= times, f"{effect!r} to happen")

    def most_at_once(self):
        """How many pairs of the effects `in` and `out` overlapped."""
        return max(itertools.accumulate({"in": 1, "out": -1}.get(effect, 0) for effect in self.effects))

    def open_workflows(self):
        async def count():
            query = f"TaskQueue = '{self.queue}' AND ExecutionStatus = 'Running'"
            return (await (await self.client.temporal()).count_workflows(query)).count

        return asyncio.run(count())

    def open(self, gate):
        (self.folder / f"{gate}.open").touch()

    def wait_until(self, id, seconds=90, **fields):
        """The item's record, once each field has this value or contains this text."""

        def matching():
            record = self.client.items.get(id)
            return all(wanted in (record[name] or "") for name, wanted in fields.items()) and record

        return until(matching, f"item {id} to have {fields}", seconds)

    def handle(self, id, action):
        """The result of `action(workflow handle)`."""

        async def act():
            return await action((await self.client.temporal()).get_workflow_handle(id))

        return asyncio.run(act())

    def query(self, id):
        return self.handle(id, lambda handle: handle.query("status"))

    def pending_activities(self, id):
        return self.handle(id, lambda handle: handle.describe()).raw_description.pending_activities

    def wait_for_close(self, id):
        until(lambda: self.handle(id, lambda handle: handle.describe()).close_time, "the workflow to close")

    def _wait_for_close_if_finished(self, id):
        """An item finishes in the ledger, and its call returns, a moment before its workflow closes."""
        with contextlib.suppress(NotFound):  # The id may be a run's.
            if self.client.items.get(id)["status"] in FINISHED:
                self.wait_for_close(id)

    def events(self, id):
        self._wait_for_close_if_finished(id)
        return self.handle(id, lambda handle: handle.fetch_history()).events

    def activities(self, id):
        """Wait for the workflow's result, and list its activities. A step that had two is listed once."""
        self.handle(id, lambda handle: handle.result())
        names = []
        for event in self.events(id):
            marker = event.marker_recorded_event_attributes.details
            if name := event.activity_task_scheduled_event_attributes.activity_type.name:
                names.append(name)
            elif "data" in marker:
                results = marker["result"].payloads if "result" in marker else ()
                if not any(b"the next activity with this name" in each.data for each in results):
                    names.append(json.loads(marker["data"].payloads[0].data)["activity_type"])
        return names

    def history(self, id):
        """The workflow's latest run as Temporal's CLI shows it, payloads decoded."""
        self._wait_for_close_if_finished(id)
        shown = self.temporal.cli("workflow", "show", "--workflow-id", id, "--detailed")
        return shown.stdout

    def jsonl(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().split("\n") if line]

    def close(self):
        for process in self.processes:
            state = "still running" if (code := process.poll()) is None else f"exited with {code}"
            process.crash()
            print(f"--- {process.arguments}, {state}\n{process.output[-3000:]}")
        self.processes.clear()
