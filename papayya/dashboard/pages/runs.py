"""The pages of runs, items and agents."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from papayya._ledger.commands import replays
from papayya._ledger.limits import rate_fence
from papayya._ledger.ownership import hosts
from papayya._ledger.reports import figures, summaries
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import HAS_BAD_STEPS, ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.rows.step_rows import ended_after
from papayya._ledger.tables import items as table
from papayya.client._queries import run_facts
from papayya.dashboard.page_request import PageRequest
from papayya.dashboard.pages import inbox
from papayya.durable._records import ledger_rows
from papayya.durable._records.client_records import StepRecord, step_record, triage_row
from papayya.durable._records.entries import noted
from papayya.durable._steps.step_call import RESERVED_PREFIX
from papayya.errors import PapayyaAPIError
from papayya.models.reply_reader import field
from papayya.tracing import trace_store as traces
from papayya.workflows import messages

PAGE = 25
STEPS_A_PAGE = 100

_COMPLETED = table.c.status == "completed"
FILTERS = {
    "all": sa.true(),
    "worked": _COMPLETED & ~HAS_BAD_STEPS,
    "degraded": _COMPLETED & HAS_BAD_STEPS,
    "failed": table.c.status == "failed",
    "waiting": table.c.status.in_(("paused", "quarantine")),
    "running": table.c.status == "running",
}


async def overview(asking: PageRequest) -> dict[str, Any]:
    agent = asking.get("agent")
    found = await asking.read(
        summaries.newest, agent=agent, item_id=None, limit=PAGE + 1, before=asking.get("before")
    )
    return {
        "agent": agent,
        "runs": [summary for run in found[:PAGE] if (summary := await asking.sum(summaries.summary, run.id))],
        "singles": {run.id for run in found} - await asking.read(_with_rows, [run.id for run in found]),
        "older": found[PAGE - 1].created_at if len(found) > PAGE else None,
        "figures": None if asking.get("before") else await asking.sum(figures.figures, None, agent),
        "days": figures.RECENT_DAYS,
    }


async def run(asking: PageRequest) -> dict[str, Any]:
    id, show = asking["id"], asking.get("show") or "all"
    if (facts := await asking.sum(run_facts.read, id, asking.project.settings.task_queue)) is None:
        raise PapayyaAPIError(404, f"There is no run {id!r} in this ledger.")
    if show not in FILTERS:
        raise PapayyaAPIError(400, f"There is no filter {show!r}.")
    found = await asking.read(_items_of, id, show, asking.number("before"))
    return {
        "facts": facts,
        "total": figures.Bar.of_run(facts.summary),
        "replays": await asking.read(_replays_of, found),
        "figures": await asking.sum(figures.figures, id, None),
        "items": found[:PAGE],
        "older": found[PAGE - 1].number if len(found) > PAGE else None,
        "filters": FILTERS,
        "show": show,
    }


@dataclass(frozen=True)
class Step:
    position: int
    record: StepRecord
    input: Any
    output: Any
    start: float
    end: float
    is_note: bool


async def item(asking: PageRequest) -> dict[str, Any]:
    record = await asking.client.items.get(asking["id"])
    row = await asking.read(item_rows.get, record["id"])
    found = await asking.read(_steps_of, record["id"], asking.number("after") or 0, STEPS_A_PAGE + 1)
    shown = found[:STEPS_A_PAGE]
    start = min((step.start for step in shown), default=0)
    return {
        "item": record,
        "row": row,
        "actions": triage_row(row)["available_actions"] if row and row.cluster else [],
        "calls": await asking.read(inbox.open_calls, [record["id"]]),
        "steps": shown,
        "start": start,
        "span": max(max((step.end for step in shown), default=0) - start, 0.001),
        "later": shown[-1].position if len(found) > STEPS_A_PAGE else None,
        "decisions": await asking.client.items.decisions(record["id"]) if row else [],
        "traces": await asking.read(traces.ids_of_item, record["id"]),
    }


async def value(asking: PageRequest) -> Any:
    """One value of an item, whole."""
    id, part = asking["id"], asking["part"]
    if (position := asking.number("step")) is not None:
        found = await asking.read(_steps_of, id, position - 1, 1)
        parts = {name: getattr(step, name) for step in found for name in ("input", "output")}
    else:
        record: Any = await asking.client.items.get(id)
        parts = {name: record[name] for name in ("input", "output", "traceback")}
        parts |= {f"call {each['call_id']}": each["arguments"] for each in record["interruptions"]}
    if part not in parts:
        raise PapayyaAPIError(404, f"Item {id!r} has no such value.")
    return parts[part]


async def search(asking: PageRequest) -> dict[str, Any]:
    text = asking["q"].strip()
    return {"q": text, **(await asking.read(_matches, text) if text else {"items": [], "runs": []})}


async def agents(asking: PageRequest) -> dict[str, Any]:
    slots = messages.slots_by_agent(
        asking.project.settings.task_queue, await asking.read(hosts.served_queues)
    )
    found = {**dict.fromkeys(slots, ("", figures.Bar())), **await asking.sum(figures.by_agent)}
    return {
        "agents": sorted(found.items(), key=lambda pair: pair[1][0], reverse=True),
        "slots": slots,
        "fenced": await asking.read(rate_fence.paused_agents),
    }


def _with_rows(db: sa.Connection, ids: list[str]) -> set[str]:
    return {id for id in ids if run_rows.get(db, id)}


def _items_of(db: sa.Connection, run_id: str, show: str, before: int | None) -> list[ItemRow]:
    query = sa.select(table).where(
        table.c.run_id == run_id, item_rows.unindexed(FILTERS[show]), ~table.c.superseded
    )
    query = query if before is None else query.where(table.c.number < before)
    return [
        item_rows.to_row(found) for found in db.execute(query.order_by(table.c.number.desc()).limit(PAGE + 1))
    ]


def _replays_of(db: sa.Connection, sources: list[ItemRow]) -> dict[str, ItemRow | None]:
    """For each item that was replayed, the replay whose result stands for it, or else its first replay."""
    found = {}
    for row in sources:
        if row.replayed_by is not None:
            best = replays.current_version(db, row)
            found[row.id] = item_rows.get(db, row.replayed_by) if best is row else best
    return found


def _matches(db: sa.Connection, text: str) -> dict[str, Any]:
    found = item_rows.search(db, item_id=text, limit=PAGE)
    found += [row for id in item_rows.ids_starting(db, text, PAGE) if (row := item_rows.get(db, id))]
    named: list[RunRow] = [
        run for id in run_rows.ids_starting(db, text, PAGE) if (run := run_rows.get(db, id))
    ]
    return {"items": list({row.id: row for row in found}.values()), "runs": named}


def _steps_of(db: sa.Connection, id: str, after: int, limit: int) -> list[Step]:
    return [_step(position, text) for position, text in ended_after(db, id, after, limit)]


def _step(position: int, text: str) -> Step:
    entry = ledger_rows.read_entry(text)
    end, record = datetime.fromisoformat(entry.completed_at).timestamp(), step_record(entry)
    input = (
        field(noted(entry, "part"), "call", "arguments") or entry.input_snapshot or noted(entry, "arguments")
    )
    is_note = str(noted(entry, "label")).startswith(RESERVED_PREFIX) and entry.outcome_status == "ok"
    return Step(
        position,
        record,
        input or None,
        record["error"] or entry.result,
        end - entry.duration_ms / 1000,
        end,
        is_note,
    )
