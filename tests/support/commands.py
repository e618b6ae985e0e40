"""Runs the `papayya` command in the test's own process, which is many times cheaper than starting one."""

import contextlib
import io
import sys
import types

import pytest

from papayya.cli import main
from papayya.durable._steps.execution import retry_log


def cli(project, *arguments, expect=0, input="", terminal=None):
    """Do as `project.cli` does. `terminal` takes the place of standard error.

    A command that hosts items leaves its host running, so give such a command a `sharing` project.
    """
    out, err, modules = io.StringIO(), io.StringIO(), set(sys.modules)
    with pytest.MonkeyPatch.context() as patch:
        project.set_env(patch)
        patch.chdir(project.folder)
        patch.setattr(sys, "argv", ["papayya", *arguments])
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "stdin", io.StringIO(input) if isinstance(input, str) else input)
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setattr(retry_log, "filters", [])
        level = retry_log.level
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(terminal or err),
            pytest.raises(SystemExit) as exit,
        ):
            main()
        retry_log.setLevel(level)
    for name in set(sys.modules) - modules:  # The next command must read the app again.
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(project.folder)):
            del sys.modules[name]
    assert (exit.value.code or 0) == expect, out.getvalue() + err.getvalue()
    return types.SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())


def refusal(project, *arguments, **options):
    """The one line that a command fails with."""
    [line] = cli(project, *arguments, expect=1, **options).stderr.splitlines()
    return line


def sharing(project, shared):
    """Give the project, which keeps its own folder, the ledger and the host of the `here` fixture.

    Other tests use that ledger too, so name each agent `ID`, and filter by it.
    """
    project.settings, project.queue = dict(shared.settings), shared.queue
    return project


def write_rows(project, *texts):
    """Write `rows.csv`, with the ids r0, r1 and so on. Return the command that runs it."""
    lines = "".join(f"r{number},{text}\n" for number, text in enumerate(texts))
    (project.folder / "rows.csv").write_text(f"id,text\n{lines}")
    return "run", "app.py", "--file", "rows.csv", "--out", "out.jsonl"
