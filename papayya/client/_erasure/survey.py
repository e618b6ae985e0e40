"""Reads whose each item is, and how items are related.

No column has an item's user. It is in the item's input, its row of a file or its metadata, as every release
has stored them, or else in a link. So the whole ledger is read, a page at a time.
"""

import json
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from papayya._ledger.reuse_tables import source_rows
from papayya._ledger.store_tables import erasures, item_links, traces, unsaved_turns
from papayya._ledger.tables import item_values, items
from papayya._serialization import previews
from papayya._util.message_key import is_message_key
from papayya.client._erasure.cost_totals import IS_ERASED
from papayya.client._erasure.subject import USER_KEY, Subject, owners_of, user_of, users_in

T = TypeVar("T")

PAGE = 500
_SESSION_KEY = "session_id"
_NOTHING: frozenset[str] = frozenset()


class ItemFacts(NamedTuple):
    id: str
    tenant: str | None
    users: Set[str]
    """Whose the item is. An item that has several users belongs to none of them alone."""
    sessions: Set[str]
    parent: str | None
    """For a child, the item whose call of `map` made it."""
    creator: str | None
    """The item or the run from inside which it was made."""
    sources: Set[str]
    """The items whose input it has a copy of: the one that it replays, and the one in a sample."""
    is_owned: bool
    """It matches the subject, or an earlier erasure for the same subject chose it."""
    is_mentioned: bool
    """It names the subject, perhaps among others."""


def pages(things: Iterable[T], size: int = PAGE) -> Iterator[list[T]]:
    """Split things into lists that are short enough for one statement."""
    listed = list(things)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def among(
    db: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    column: sa.ColumnElement[Any],
    wanted: Iterable[Any],
) -> list[Any]:
    """Return the query's rows in which the column has one of any number of values."""
    return [row for page in pages(wanted) for row in db.execute(query.where(column.in_(page)))]


def survey(db: sa.Connection, subject: Subject) -> dict[str, ItemFacts]:
    """Return the facts of each item that matches the subject, or has a user, a session or a relative."""
    chosen = set(db.scalars(sa.select(erasures.c.item).filter_by(request=subject.digest)))
    found, after = {}, 0
    while page := db.execute(_ITEMS.where(items.c.number > after)).all():
        users, sessions = _linked(db, (items.c.number > after) & (items.c.number <= page[-1].number))
        for row in page:
            facts = _facts_of(row, subject, users.get(row.id, _NOTHING), sessions.get(row.id, _NOTHING))
            facts = facts._replace(is_owned=True) if row.id in chosen else facts
            has_ties = facts.users or facts.sessions or facts.parent or facts.creator or facts.sources
            if has_ties or facts.is_owned or facts.is_mentioned:
                found[row.id] = facts
        after = page[-1].number
    referred_to = {id for each in found.values() for id in (*each.sources, each.creator, each.parent) if id}
    for row in among(db, _ITEMS, items.c.id, referred_to - found.keys()):
        found[row.id] = _facts_of(row, subject, _NOTHING, _NOTHING)
    return found


def _if_it_names_anyone(column: sa.Column[str]) -> sa.Label[str]:
    """The column's text, unless there is no need to send and parse it."""
    has_key = column.contains(f'"{USER_KEY}"') | column.contains(f'"{_SESSION_KEY}"')
    return sa.case((has_key, column)).label(column.name)


_ITEMS = (
    sa.select(
        *items.c["id", "number", "item_id", "partition_key", "parent_id", "parent_run_id"],
        *items.c["replayed_from", "kept_from"],
        *map(_if_it_names_anyone, (item_values.c.input, source_rows.c.cells, items.c.metadata)),
    )
    .outerjoin_from(items, item_values)
    .outerjoin(source_rows, source_rows.c.item == items.c.id)
    .where(~IS_ERASED)
    .order_by(items.c.number)
    .limit(PAGE)
)


def _linked(
    db: sa.Connection, page: sa.ColumnElement[bool]
) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """The users and the sessions of the runs inside these items. Earlier releases stored no links."""

    def by_item(target: sa.Column[str], *conditions: sa.ColumnElement[bool]) -> list[Any]:
        query = sa.select(items.c.id, target).where(page, target.table.c.item == items.c.id, *conditions)
        return list(db.execute(query.where(target.is_not(None))))

    users = by_item(item_links.c.target, item_links.c.kind == "user")
    sessions = by_item(item_links.c.target, item_links.c.kind == "session")
    sessions += by_item(traces.c.session) + by_item(unsaved_turns.c.session)
    return grouped(users), grouped(sessions)


def grouped(pairs: Iterable[Any]) -> dict[str, set[str]]:
    """Gather the second value of each pair under the first."""
    groups: dict[str, set[str]] = {}
    for key, value in pairs:
        groups.setdefault(key, set()).add(value)
    return groups


def _facts_of(row: Any, subject: Subject, linked_users: Set[str], linked_sessions: Set[str]) -> ItemFacts:
    data = input, *_ = plain(row.input), cells_in(row.cells), plain(row.metadata)
    named = users_in(list(data)) | linked_users
    users = owners_of(*data) if any(map(user_of, data)) else named
    sessions = linked_sessions | _session_of(input)
    ids = row.partition_key, sessions, {row.id, row.item_id}
    return ItemFacts(
        id=row.id,
        tenant=row.partition_key,
        users=users or _NOTHING,
        sessions=sessions or _NOTHING,
        parent=row.parent_id,
        creator=row.parent_run_id,
        sources={row.replayed_from, row.kept_from} - {None} or _NOTHING,
        is_owned=subject.owns(users, *ids),
        is_mentioned=subject.appears_in(named, *ids),
    )


def plain(stored: str | None) -> Any:
    return None if stored is None else previews.plain(json.loads(stored))


def cells_in(stored: str | None) -> dict[str, Any]:
    """A file's row as `source_cells` stored it, without the long cells that are in its item's input."""
    return {str(name): cell for name, cell, _ in plain(stored) or ()}


def _session_of(input: Any) -> set[str]:
    """The session that an `Agent`'s input names. A function's `session_id` may mean anything."""
    is_turn = isinstance(input, dict) and any(map(is_message_key, input))
    return {str(input[_SESSION_KEY])} if is_turn and input.get(_SESSION_KEY) not in (None, "") else set()
