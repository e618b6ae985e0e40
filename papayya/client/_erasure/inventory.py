"""Everything in the ledger that an erasure is to delete, and the report that counts it."""

from dataclasses import dataclass
from typing import TypedDict

import sqlalchemy as sa

from papayya._ledger import store_tables
from papayya._ledger.wait_tables import events
from papayya._statuses import OPEN
from papayya.client._erasure import item_removal, quotations, report_removal, store_removal
from papayya.client._erasure.selection import select
from papayya.client._erasure.subject import Subject
from papayya.client._erasure.survey import among


class Erased(TypedDict):
    """What `erase` removed or, in a dry run, would remove."""

    items: int
    open_items: int
    """How many of the items had not finished, and so are cancelled first."""
    runs: int
    """The runs that had no other items."""
    steps: int
    events: int
    traces: int
    sessions: int
    messages: int
    memories: int
    cache_entries: int
    eval_cases: int
    schedules: int
    workflows: int
    workflows_pending: int
    """How many of the workflows Temporal has agreed to delete, and had not deleted when the time was up."""
    shared_items: list[str]
    """The ids of items that are kept because they are not the subject's alone. They may hold its text."""
    shared_sessions: list[str]
    """The ids of sessions that lose only the subject's turns. Their other turns may quote those."""


@dataclass(frozen=True, kw_only=True)
class Inventory:
    work: item_removal.Work
    stored: store_removal.Stored
    orphans: set[str]
    """The kept items that an erased item or run has made."""
    readers: set[str]
    """The kept items that took a turn on a session which loses turns. Their prompts show those turns."""
    report: Erased
    """It counts nothing in Temporal."""

    @property
    def item_ids(self) -> list[str]:
        return [row.id for row in self.work.items]


def take(db: sa.Connection, subject: Subject) -> Inventory:
    chosen = select(db, subject)
    work, stored = item_removal.find(db, chosen.items), store_removal.find(db, subject, chosen)
    gone = chosen.items | {run.id for run in work.runs}
    kept = [each for each in chosen.facts.values() if each.id not in chosen.items]
    orphans = {each.id for each in kept if each.creator in gone}
    readers = {each.id for each in kept if each.sessions & chosen.visited_sessions}
    recallers = quotations.items_that_recalled(db, stored.memories, stored.spaces) - chosen.items

    def count(column: sa.Column[str], keys: set[str]) -> int:
        return sum(count for (count,) in among(db, sa.select(sa.func.count(column)), column, keys))

    report = Erased(
        items=len(work.items),
        open_items=sum(row.status in OPEN for row in work.items),
        runs=len(work.runs),
        steps=sum(row.step_count for row in work.items),
        events=count(events.c.item, chosen.items),
        traces=len(stored.traces),
        sessions=count(store_tables.sessions.c.id, stored.sessions),
        messages=len(stored.messages),
        memories=len(stored.memories),
        cache_entries=len(stored.cache_entries),
        eval_cases=report_removal.count(db, subject, chosen.items),
        schedules=0,
        workflows=0,
        workflows_pending=0,
        shared_items=sorted({*chosen.shared_items, *orphans, *recallers, *stored.reply_copies.values()}),
        shared_sessions=sorted(stored.shared_sessions),
    )
    return Inventory(work=work, stored=stored, orphans=orphans, readers=readers, report=report)
