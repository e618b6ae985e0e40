"""Finds and deletes what a subject has outside its items: messages, traces, memories and cache entries."""

import collections
import re
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from papayya._ledger import store_tables
from papayya._ledger.people_tables import session_owners
from papayya._ledger.reuse_tables import replies, source_rows
from papayya._ledger.store_tables import item_links, messages, spaces, traces, unsaved_turns, vectors
from papayya._ledger.tables import items, lock_name, starts, steps
from papayya._serialization import digests
from papayya.agents._loop.trace_builder import trace_id
from papayya.agents._run.record_groups import ROOT_GROUP
from papayya.client._erasure.selection import Selection
from papayya.client._erasure.subject import Subject, owners_of
from papayya.client._erasure.survey import among, cells_in, grouped
from papayya.context import caches
from papayya.context._vectors.collection import record_change
from papayya.context.memory import owner_of
from papayya.durable._records.ledger_rows import read_entry

_SESSION_COLUMNS = [store_tables.sessions.c.id, unsaved_turns.c.session, traces.c.session]
"""A session is deleted by deleting the rows that have its id in these columns."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """The keys of the rows to delete."""

    sessions: set[str]
    shared_sessions: set[str]
    """The sessions that keep other people's turns, or turns that were not asked for."""
    disowned_sessions: set[str]
    """The sessions that lose the record of their owner. An owner keeps a session that only loses turns."""
    messages: list[tuple[str, int]]
    """The session and the position of each message, including those of whole sessions."""
    traces: set[str]
    memories: set[int]
    spaces: set[str]
    cache_entries: set[str]
    reply_copies: dict[int, str]
    """The copies that kept items took of the subject's replies, each with the item that took it."""
    source_rows: set[str]
    """The rows of files that were stored for items which were then never created."""


def find(db: sa.Connection, subject: Subject, chosen: Selection) -> Stored:
    links = grouped(
        among(db, sa.select(item_links.c.kind, item_links.c.target), item_links.c.item, chosen.items)
    )
    own_traces = {id for (id,) in among(db, sa.select(traces.c.id), traces.c.item, chosen.items)}
    turns = own_traces | links.get("turn", set()) | {trace_id(id, ROOT_GROUP) for id in chosen.items}
    doomed, survivors = _messages(db, subject, chosen, turns)
    in_use = {id for each in chosen.facts.values() if each.id not in chosen.items for id in each.sessions}
    sessions = chosen.sessions | (chosen.visited_sessions - survivors - in_use)
    of_sessions = among(db, sa.select(traces.c.id), traces.c.session, sessions)
    whole_spaces = _spaces_of(db, chosen.users)
    of_users = among(db, sa.select(vectors.c.id), vectors.c.space, whole_spaces)
    added = among(db, sa.select(vectors.c.id), vectors.c.id, map(int, links.get("memory", ())))
    owned = among(db, sa.select(session_owners.c.session), session_owners.c.user_id, chosen.users)
    return Stored(
        sessions=sessions,
        shared_sessions=chosen.visited_sessions - sessions,
        disowned_sessions=chosen.sessions | {id for (id,) in owned},
        messages=doomed,
        traces=own_traces | {id for (id,) in of_sessions},
        memories={id for (id,) in (*of_users, *added)} | _extracted(db, chosen),
        spaces=whole_spaces,
        cache_entries=_cache_entries(db, subject, links.get("cache", set())),
        reply_copies=_reply_copies(db, chosen.items),
        source_rows=_unused_source_rows(db, subject),
    )


def _messages(
    db: sa.Connection, subject: Subject, chosen: Selection, turns: set[str]
) -> tuple[list[tuple[str, int]], set[str]]:
    """Return the messages to delete, and the sessions that have others."""
    doomed, survivors = [], set()
    query = sa.select(*messages.c["session", "position", "trace", "user_id", "partition_key"])
    for session, position, turn, user, tenant in among(
        db, query, messages.c.session, chosen.visited_sessions
    ):
        if (
            session in chosen.sessions
            or turn in turns
            or subject.owns({user} - {None}, tenant, {session}, set())
        ):
            doomed.append((session, position))
        else:
            survivors.add(session)
    return doomed, survivors


def _spaces_of(db: sa.Connection, users: set[str] | set[str | None]) -> set[str]:
    owners = (digests.digest(owner_of(user)) for user in users)
    return {id for (id,) in among(db, sa.select(spaces.c.id), spaces.c.owner, owners)}


def _extracted(db: sa.Connection, chosen: Selection) -> set[int]:
    """The memories that agents drew from these items. Earlier releases stored no links to them."""
    is_extraction = steps.c.label.regexp_match(r"(^|/)remember(#\d+)?$")
    query = sa.select(steps.c.item, steps.c.entry).where(is_extraction)
    facts: dict[str | None, set[str]] = collections.defaultdict(set)
    for item, entry in among(db, query, steps.c.item, chosen.items):
        result = read_entry(entry).result
        for user in chosen.facts[item].users or [None]:
            facts[user].update(map(str, result) if isinstance(result, list) else ())
    found = set()
    for user in facts.keys() - chosen.users:
        theirs = sa.select(vectors.c.id).where(vectors.c.space.in_(_spaces_of(db, {user})))
        found |= {id for (id,) in among(db, theirs, vectors.c.text, facts[user])}
    return found


def _cache_entries(db: sa.Connection, subject: Subject, written: set[str]) -> set[str]:
    """The entries that the subject's items wrote, and those that have its id as a word of their key."""
    if (table := caches.table_in(db)) is None:
        return set()
    found = {digest for (digest,) in among(db, sa.select(table.c.digest), table.c.digest, written)}
    if subject.item_id is None and subject.session_id is None:
        ids = subject.given.values()
        words = [re.compile(rf"(?<![\w.@-]){re.escape(id)}(?![\w.@-])") for id in ids]
        query = sa.select(table.c.digest, table.c.key).where(
            *(table.c.key.contains(id, autoescape=True) for id in ids)
        )
        found |= {digest for digest, key in db.execute(query) if all(word.search(key) for word in words)}
    return found


def _reply_copies(db: sa.Connection, ids: set[str]) -> dict[int, str]:
    copy = replies.alias("copy")
    is_copy = copy.c.fingerprint == replies.c.fingerprint, copy.c.origin == replies.c.origin
    query = sa.select(copy.c.number, copy.c.item).where(*is_copy, replies.c.taken_for.is_(None))
    return {number: item for number, item in among(db, query, replies.c.item, ids) if item not in ids}


def _unused_source_rows(db: sa.Connection, subject: Subject) -> set[str]:
    """Only an item knows which columns were its key and its tenant, so any cell of these rows may match."""
    query = sa.select(source_rows.c.item, source_rows.c.cells).where(source_rows.c.cells.is_not(None))
    found, others = set(), {value for name, value in subject.given.items() if name != "user_id"}
    for item, stored in db.execute(query.where(~sa.exists().where(items.c.id == source_rows.c.item))):
        cells = cells_in(stored)
        if others <= set(map(str, cells.values())) and subject.user_id in (None, *owners_of(cells)):
            found.add(item)
    return found


def delete_rows(db: sa.Connection, keys: list[Any], column: sa.Column[Any]) -> None:
    db.execute(column.table.delete().where(column.in_(keys)))


def delete_sessions(db: sa.Connection, ids: list[str]) -> None:
    for id in sorted(ids):
        lock_name(db, f"session {id}")
    for column in _SESSION_COLUMNS:
        delete_rows(db, ids, column)


def delete_messages(db: sa.Connection, keys: list[tuple[str, int]]) -> None:
    """The session's revision is raised, so that a turn that compacts it does not put the messages back."""
    table = store_tables.sessions
    for id, positions in sorted(grouped(keys).items()):
        lock_name(db, f"session {id}")
        db.execute(messages.delete().filter_by(session=id).where(messages.c.position.in_(positions)))
        db.execute(table.update().filter_by(id=id).values(revision=table.c.revision + 1))


def delete_memories(db: sa.Connection, ids: list[int]) -> None:
    removal = vectors.delete().where(vectors.c.id.in_(ids)).returning(vectors.c.space)
    for space, count in sorted(collections.Counter(db.scalars(removal)).items()):
        record_change(db, space, -count)


def delete_spaces(db: sa.Connection, ids: list[str]) -> None:
    """A collection's title has its user's id."""
    delete_rows(db, ids, vectors.c.space)
    delete_rows(db, ids, spaces.c.id)


def delete_cache_entries(db: sa.Connection, keys: list[str]) -> None:
    if (table := caches.table_in(db)) is not None:
        delete_rows(db, keys, table.c.digest)


def delete_starts(db: sa.Connection, tenant: str) -> None:
    db.execute(starts.delete().filter_by(tenant=tenant))
