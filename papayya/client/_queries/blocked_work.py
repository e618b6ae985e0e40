"""Finds work that has not gone wrong, but cannot move until a person starts or resumes something.

`papayya triage` and the dashboard's Inbox both show these, in the same words.
"""

import shlex
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from papayya._fences import APPROVAL
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items as table
from papayya._ledger.tables import runs as runs_table
from papayya._util.clock import timestamp
from papayya._util.display_text import counted
from papayya.workflows.messages import agent_queue

_SUBMITTING_SECONDS = 60
"""A run whose items are still being submitted after this long may have been cut off."""


@dataclass(frozen=True, kw_only=True)
class BlockedWork:
    needs: Literal["worker", "caller", "resume"]
    agent: str
    heading: str
    advice: str
    command: str | None = None
    """The command that `advice` leads up to."""
    run: RunRow | None = None
    """The run that waits, if the work belongs to one."""
    example: str | None = None
    """The id of one of the items, if they belong to no run."""


def find(db: sa.Connection) -> list[BlockedWork]:
    """Paused runs and paused items are not among these, since they are listed with their fences."""
    alive = hosts.alive(db)
    return [*_fenced_agents(db), *_items_without_host(db, alive), *_runs_without_caller(db, alive)]


def _fenced_agents(db: sa.Connection) -> Iterator[BlockedWork]:
    for agent, reason in rate_fence.paused_agents(db).items():
        yield BlockedWork(
            needs="resume",
            agent=agent,
            heading=f"The rate fence holds agent {agent}: {reason}",
            advice="Its runs and submitted items do not start. Fix the cause, then resume it:",
            command=f"client.agents.resume({agent!r})",
        )


def _items_without_host(db: sa.Connection, alive: list[str]) -> Iterator[BlockedWork]:
    is_due = table.c.wake_at.is_(None) | (table.c.wake_at <= hosts.now(db))
    is_unheld = table.c.host_id.is_(None) | table.c.host_id.not_in(alive)
    states = [
        table.c.status == "queued",
        (table.c.status == "running") & is_unheld & is_due,
        (table.c.fence == APPROVAL) & table.c.wake_at.is_not(None),  # Some of its calls have been decided.
    ]
    keys = [table.c.agent, table.c.task_queue, sa.func.nullif(table.c.run_id, table.c.id)]
    keys.append(table.c.submitted | table.c.call_style.is_not(None))
    query = sa.select(*keys, sa.func.count(), sa.func.min(table.c.id)).where(
        sa.or_(*states), item_rows.unindexed(table.c.task_queue.is_not(None)), ~table.c.superseded
    )
    served = hosts.served_queues(db)
    found: Iterable[Any] = db.execute(query.group_by(*keys).order_by(sa.func.min(table.c.number))).all()
    for agent, queue, run_id, is_for_workers, count, example in found:
        run = run_rows.get(db, run_id) if run_id else None
        if is_for_workers and agent_queue(queue, agent) in served:
            continue
        if run and (run.host_id in alive or run.fence or run.cancelled or not run.exhausted):
            continue  # Its caller is at work on it, or the run as a whole is what waits.
        whose = f"Run {run.id} of {agent}" if run else f"Agent {agent}"
        place: dict[str, Any] = {"agent": agent, "run": run, "example": None if run else example}
        if is_for_workers:
            yield BlockedWork(
                needs="worker",
                heading=f"{whose} has {counted(count, 'item')} waiting for a worker",
                advice="To start one:",
                command=f"papayya worker {shlex.quote(run.app if run and run.app else 'APP')}",
                **place,
            )
        else:
            yield BlockedWork(
                needs="caller",
                heading=f"{whose} has {counted(count, 'item')} whose caller has gone",
                advice="To continue, run the same code again with the same run_id.",
                **place,
            )


def _runs_without_caller(db: sa.Connection, alive: list[str]) -> Iterator[BlockedWork]:
    query = sa.select(runs_table).where(
        ~runs_table.c.exhausted, ~runs_table.c.cancelled, runs_table.c.fence.is_(None)
    )
    for run in map(run_rows.to_run, db.execute(query.order_by(runs_table.c.created_at.desc())).all()):
        on_a_store = (table.c.run_id == run.id) & (table.c.status == "running") & table.c.task_queue.is_(None)
        # A run on a checkpoint store has no host, so only its items show that it is moving.
        if run.host_id in alive or item_rows.exist(db, on_a_store):
            continue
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
        yield BlockedWork(
            needs="caller", agent=run.agent, heading=heading, advice=advice, command=command, run=run
        )
