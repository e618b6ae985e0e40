"""Runs an agent on one input as far as its first model request, and sends nothing."""

import dataclasses
import functools
import socket
import sys
from pathlib import Path
from typing import Any

from papayya import _runtime
from papayya.client._local_runs.local_run import LocalRun, new_run
from papayya.durable import active_context
from papayya.durable._attempt.rehearsal import Rehearsal
from papayya.durable._records.failures import describe
from papayya.durable.agent_spec import AgentSpec

_PLATFORM_PROGRAMS = ("uname", "file", "lsb_release")
"""SDKs run these, through the `platform` module, to fill in their headers."""


def rehearse(agent: AgentSpec, value: Any) -> Rehearsal:
    """The steps before the request do run, but nothing is recorded."""
    rehearsal, runtime = Rehearsal(), _runtime.current()
    _watch_for_unseen_calls()
    with runtime.using(dataclasses.replace(runtime.services, rehearsal=rehearsal, is_durable=False)):
        run = LocalRun(agent, new_run(agent, run_id=None, budget_usd=None), call_style="input")
        try:
            run.run(run.plan([(value, None, None, None)]), concurrency=1, keep_going=False)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            if not (rehearsal.request or rehearsal.obstacle):
                rehearsal.obstacle, rehearsal.has_failed = f"it failed first, with {describe(error)}", True
    return rehearsal


@functools.cache
def _watch_for_unseen_calls() -> None:
    """Stop an LLM step that reaches out in a way that papayya cannot read, since that may cost money."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "subprocess.Popen") and (
            rehearsal := _runtime.current().services.rehearsal
        ):
            meter = active_context.meter()
            if meter and meter.step.kind == "llm" and not _is_harmless(event, arguments[0]):
                rehearsal.stop_because(
                    f"step {meter.step.label!r} was about to call out in a way that papayya cannot see"
                )

    sys.addaudithook(audit)


def _is_harmless(event: str, target: Any) -> bool:
    if event == "socket.connect":
        return target.family not in (socket.AF_INET, socket.AF_INET6)
    return Path(str(target)).name in _PLATFORM_PROGRAMS
