"""Finds work that has not gone wrong, but cannot move until a person starts or resumes something.

`papayya triage` and the dashboard's Inbox both show this work. The advice here is the command line's, and
`papayya/dashboard/advice.py` has the Inbox's.
"""

import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection

from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import waiting_work
from papayya._ledger.rows import run_rows
from papayya._util.clock import timestamp
from papayya._util.display_text import counted
from papayya.workflows.messages import agent_queue

_SUBMITTING_SECONDS = 60
"""A run whose items are still being submitted after this long may have been cut off."""


@dataclass(frozen=True)
class BlockedWork:
    needs: Literal["worker", "caller", "resume"]
    agent: str
    heading: str
    advice: str
    command: str | None = None
    """The command that `advice` introduces."""
    run: run_rows.RunRow | None = None
    """The run that waits, if the work belongs to one."""
    example: str | None = None
    """The id of one of the items, if they belong to no run."""


def find(db: Connection) -> list[BlockedWork]:
    """List the blocked work. Paused runs and items are left out, since triage lists them by their fences."""
    alive = hosts.alive(db)
    return [*_paused_agents(db), *_items_without_host(db, alive), *_runs_without_caller(db, alive)]


def _paused_agents(db: Connection) -> Iterator[BlockedWork]:
    for agent, reason in rate_fence.paused_agents(db).items():
        heading = f"The rate fence holds agent {agent}: {reason}"
        advice = "Its runs and submitted items do not start. Fix the cause, then resume it:"
        yield BlockedWork("resume", agent, heading, advice, f"client.agents.resume({agent!r})")


def _items_without_host(db: Connection, alive: list[str]) -> Iterator[BlockedWork]:
    served = hosts.served_queues(db)
    for group in waiting_work.unhosted_items(db, alive):
        agent, run = group.agent, run_rows.get(db, group.run_id) if group.run_id else None
        if group.is_for_workers and agent_queue(group.task_queue, agent) in served:
            continue
        if run and (run.host_id in alive or run.fence or run.cancelled or not run.exhausted):
            continue  # Either the run's caller is at work, or the whole run is what waits.
        whose = f"Run {run.id} of {agent}" if run else f"Agent {agent}"
        has, example = f"{whose} has {counted(group.count, 'item')}", None if run else group.example
        if group.is_for_workers:
            start = f"papayya worker {shlex.quote(run.app if run and run.app else 'APP')}"
            heading = f"{has} waiting for a worker"
            yield BlockedWork("worker", agent, heading, "To start one:", start, run, example)
        else:
            advice = "To continue, run the same code again with the same run_id."
            yield BlockedWork("caller", agent, f"{has} whose caller has gone", advice, None, run, example)


def _runs_without_caller(db: Connection, alive: list[str]) -> Iterator[BlockedWork]:
    for run in waiting_work.runs_without_caller(db, alive):
        name = f"Run {run.id} of {run.agent}"
        if run.task_queue is None:
            what, how = ("command", "") if run.app else ("code", ", with this run_id")
            heading = f"{name} stopped before its end, and is waiting for its {what}"
            advice = f"To continue it, run the same {what} again{how}. To give it up:"
        elif run.created_at < timestamp(time.time() - _SUBMITTING_SECONDS):
            heading = f"{name} is waiting for the rest of its items to be submitted"
            advice = "If that was cut off, submit it again with the same idempotency_key. To give it up:"
        else:
            continue
        command = f"papayya runs cancel {shlex.quote(run.id)}"
        yield BlockedWork("caller", run.agent, heading, advice, command, run)
