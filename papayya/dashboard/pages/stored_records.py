"""The pages of sessions, traces and evaluations."""

import json
from typing import Any

import sqlalchemy as sa

from papayya._ledger import store_tables
from papayya.agents._evaluation.cases import key_of
from papayya.context._storage import database_sessions
from papayya.dashboard.page_request import PageRequest
from papayya.errors import PapayyaAPIError
from papayya.evals import report_store as reports
from papayya.models._wire import request_cleanup
from papayya.tracing import trace_store as trace_stores
from papayya.tracing.spans import SpanRow

PAGE = 50
_MESSAGES = store_tables.messages.c


async def sessions(asking: PageRequest) -> dict[str, Any]:
    found = await asking.read(_sessions, asking.get("before"))
    return {"sessions": found[:PAGE], "older": found[PAGE - 1]["updated_at"] if len(found) > PAGE else None}


async def session(asking: PageRequest) -> dict[str, Any]:
    if (found := await asking.read(_messages, asking["id"], asking.number("before"))) is None:
        raise PapayyaAPIError(404, f"There is no session {asking['id']!r}.")
    earlier = found[2 * PAGE - 1]["position"] if len(found) > 2 * PAGE else None
    return {"id": asking["id"], "messages": found[: 2 * PAGE][::-1], "earlier": earlier}


async def traces(asking: PageRequest) -> dict[str, Any]:
    filters = {name: asking.get(name) for name in ("agent", "status", "session")}
    before = asking.get("before")
    try:
        found = await asking.read(
            trace_stores.search, PAGE + 1, before=None if before is None else float(before), **filters
        )
    except ValueError as error:
        raise PapayyaAPIError(400, str(error)) from None
    return {
        "traces": found[:PAGE],
        "filters": filters,
        "older": found[PAGE - 1].start_time if len(found) > PAGE else None,
    }


async def trace(asking: PageRequest) -> dict[str, Any]:
    if (found := await trace_stores.traces().get(asking["id"])) is None:
        raise PapayyaAPIError(404, f"There is no trace {asking['id']!r}.")

    def flat(rows: tuple[SpanRow, ...], depth: int) -> list[tuple[int, SpanRow]]:
        return [each for row in rows for each in ((depth, row), *flat(row.children, depth + 1))]

    return {"trace": found, "rows": flat(found.walk(), 0), "span": max(found.duration or 0, 0.001)}


async def evaluations(asking: PageRequest) -> dict[str, Any]:
    return {"reports": await reports.evals().list(limit=PAGE, agent=asking.get("agent"))}


async def evaluation(asking: PageRequest) -> dict[str, Any]:
    if (report := await reports.evals().get(asking["id"])) is None:
        raise PapayyaAPIError(404, f"There is no report {asking['id']!r}.")
    regressed, start = {each.index for each in report.regressions}, asking.number("from") or 0
    ordered = sorted(report.cases, key=lambda each: (each.index not in regressed, each.passed))
    following = start + 2 * PAGE
    return {
        "report": report,
        "regressed": regressed,
        "cases": ordered[start:following],
        "following": following if following < len(ordered) else None,
        "key_of": key_of,
    }


def _sessions(db: sa.Connection, before: str | None) -> list[dict[str, Any]]:
    columns, turns = store_tables.sessions.c, store_tables.saved_turns.c
    query = sa.select(columns.id, columns.updated_at).order_by(columns.updated_at.desc()).limit(PAGE + 1)
    found = []
    for id, updated_at in db.execute(query.where(columns.updated_at < before) if before else query).all():
        first = db.scalar(
            sa.select(_MESSAGES.item).filter_by(session=id).order_by(_MESSAGES.position).limit(1)
        )
        found.append(
            {
                "id": id,
                "updated_at": updated_at,
                "size": db.scalar(sa.select(sa.func.count()).where(_MESSAGES.session == id)),
                "agents": db.scalars(sa.select(turns.agent).filter_by(session=id).distinct()).all(),
                "opening": request_cleanup.text_of(json.loads(first or "{}").get("content")),
            }
        )
    return found


def _messages(db: sa.Connection, id: str, before: int | None) -> list[dict[str, Any]] | None:
    """Newest first."""
    if db.scalar(store_tables.sessions.select().filter_by(id=id)) is None:
        return None
    query = store_tables.messages.select().filter_by(session=id).order_by(_MESSAGES.position.desc())
    query = query if before is None else query.where(_MESSAGES.position < before)
    return [
        {"position": row.position, **vars(database_sessions.readable_message(row.created_at, row.item))}
        for row in db.execute(query.limit(2 * PAGE + 1))
    ]
