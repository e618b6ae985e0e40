"""The processes that a test starts."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

from servers import until


@functools.cache
def launcher():
    """It exits when this process does."""
    command = [sys.executable, "-u", Path(__file__).with_name("launcher.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


class Process:
    """`python ARGUMENTS`. A `cold` one is a new interpreter, with nothing imported and its own hash seed."""

    def __init__(self, arguments, folder, env, *, cold, input="", split=False):
        self.arguments, self._child = arguments, None
        stem = folder / f"process-{uuid.uuid4().hex[:6]}"
        self._ending = stem.with_suffix(".exit")
        self._streams = [stem.with_suffix(suffix) for suffix in (".in", ".log", ".err" if split else ".log")]
        for path, text in zip(self._streams, (input, "", ""), strict=True):
            path.write_text(text)
        if cold:
            given, out, err = self._streams
            with given.open() as stdin, out.open("a") as stdout, err.open("a") as stderr:
                command = [sys.executable, "-u", *arguments]
                self._child = subprocess.Popen(
                    command, cwd=folder, env=env, stdin=stdin, stdout=stdout, stderr=stderr
                )
            self.pid = self._child.pid
        else:
            request = {
                "arguments": arguments,
                "folder": folder,
                "env": env,
                "streams": self._streams,
                "ending": self._ending,
            }
            print(json.dumps(request, default=str), file=launcher().stdin, flush=True)
            self.pid = int(launcher().stdout.readline())

    @property
    def output(self):
        return self._streams[1].read_text()

    stdout = output

    @property
    def stderr(self):
        return self._streams[2].read_text()

    def poll(self):
        if self._child:
            return self._child.poll()
        written = self._ending.read_text() if self._ending.exists() else ""
        return int(written) if written.endswith("\n") else None

    def wait(self):
        until(lambda: self.poll() is not None, f"{self.arguments} to exit", 200)
        return self.poll()

    def finish(self, expect=0):
        assert self.wait() == expect, self.output + self.stderr
        return self.output

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def stop(self):
        """Terminate it, and see it exit cleanly."""
        self.terminate()
        return self.finish()

    def crash(self):
        self.send_signal(signal.SIGKILL)
        self.wait()
