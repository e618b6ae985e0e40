"""Saves traces in papayya's own tables, and finds them again."""

import builtins
import json
from collections.abc import Collection
from typing import Any, Protocol, get_args

import sqlalchemy as sa

from papayya._ledger import store_tables, tables
from papayya._ledger.open_databases import Database
from papayya._util.options import CountOrZero, check_value
from papayya.durable import item_links
from papayya.tracing.spans import Span, SpanStatus, Trace

_COLUMNS = store_tables.traces.c


class TraceStore(Protocol):
    """Saves and reads traces. `db.traces()` returns the one for the configured database."""

    async def save(self, trace: Trace) -> None:
        """Save a trace, in place of any that has the same id."""

    async def get(self, trace_id: str) -> Trace | None:
        """Return the trace with this id, or `None` if there is none."""

    async def list(
        self,
        *,
        limit: int = 50,
        agent: str | None = None,
        status: str | None = None,
        session_id: str | None = None,
    ) -> builtins.list[Trace]:
        """Return the traces that match every filter, newest first.

        Args:
            limit: The most traces to return.
            agent: An agent's name, or the name of its class.
            status: `ok` or `error`, as `Trace.status` gives it.
            session_id: A session's id.

        Raises:
            ValueError: `limit` or `status` is not valid.
        """


def traces() -> TraceStore:
    """Return a `TraceStore` for the traces in the configured database."""
    return _Traces()


class _Traces:
    async def save(self, trace: Trace) -> None:
        ledger = await Database().open()
        await ledger.write(item_links.tied(ledger, save), row_for(trace))

    async def get(self, trace_id: str) -> Trace | None:
        found = await (await Database().open()).read(_latest, 1, _COLUMNS.id == trace_id)
        return found[0] if found else None

    async def list(
        self,
        *,
        limit: int = 50,
        agent: str | None = None,
        status: str | None = None,
        session_id: str | None = None,
    ) -> builtins.list[Trace]:
        check_value("limit", limit, CountOrZero)
        found = (await Database().open()).read(search, limit, agent=agent, status=status, session=session_id)
        return await found


def as_data(trace: Trace) -> dict[str, Any]:
    return {**vars(trace), "spans": [vars(span) for span in trace.spans]}


def from_data(data: dict[str, Any]) -> Trace:
    return Trace(**{**data, "spans": [Span(**span) for span in data["spans"]]})


def row_for(trace: Trace) -> dict[str, Any]:
    return {
        "id": trace.id,
        "name": trace.name,
        "agent": trace.metadata.get("agent"),
        "item": trace.metadata.get("run_id"),
        "session": trace.session_id,
        "status": trace.status,
        "start_time": trace.start_time,
        "trace": json.dumps(as_data(trace), ensure_ascii=False, separators=(",", ":"), default=str),
    }


def save(db: sa.Connection, row: dict[str, Any]) -> None:
    tables.upsert_row(db, store_tables.traces, row)


def search(
    db: sa.Connection,
    limit: int,
    *,
    agent: str | None,
    status: str | None,
    session: str | None,
    before: float | None = None,
) -> list[Trace]:
    """The newest traces that match every filter. `before` is a start time, for paging."""
    if status not in (None, *get_args(SpanStatus)):
        raise ValueError(f"A trace's status is 'ok' or 'error', not {status!r}.")
    wanted = [(_COLUMNS.status, status), (_COLUMNS.session, session)]
    conditions = [column == value for column, value in wanted if value is not None]
    if agent is not None:
        conditions.append((_COLUMNS.agent == agent) | (_COLUMNS.name == agent))
    if before is not None:
        conditions.append(_COLUMNS.start_time < before)
    return _latest(db, limit, *conditions)


def ids_of_item(db: sa.Connection, item: str) -> list[str]:
    """The ids of an item's first 20 traces, oldest first."""
    query = sa.select(_COLUMNS.id).filter_by(item=item).order_by(_COLUMNS.start_time)
    return list(db.scalars(query.limit(20)))


def stored_among(db: sa.Connection, ids: Collection[str]) -> set[str]:
    """The ids among these that have a trace."""
    return set(db.scalars(sa.select(_COLUMNS.id).where(_COLUMNS.id.in_(ids))))


def with_ids(db: sa.Connection, ids: Collection[str]) -> dict[str, Trace]:
    return {trace.id: trace for trace in _latest(db, None, _COLUMNS.id.in_(ids))}


def with_id_prefix(db: sa.Connection, prefix: str, limit: int) -> list[Trace]:
    return _latest(db, limit, _COLUMNS.id.startswith(prefix, autoescape=True))


def of_item(db: sa.Connection, item: str) -> list[Trace]:
    """An item's traces, oldest first."""
    return _latest(db, None, _COLUMNS.item == item)[::-1]


def _latest(db: sa.Connection, limit: int | None, *conditions: sa.ColumnElement[bool]) -> list[Trace]:
    query = sa.select(_COLUMNS.trace).where(*conditions).order_by(_COLUMNS.start_time.desc()).limit(limit)
    return [from_data(json.loads(text)) for text in db.scalars(query)]
