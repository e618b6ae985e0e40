"""Makes a new item from one that did not work."""

import contextlib
import uuid

import sqlalchemy as sa

from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import item_rows, run_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.tables import item_values, steps
from papayya._ledger.tables import items as table
from papayya._statuses import (
    FINISHED,
    OPEN,
    ItemStatus,
)
from papayya.errors import (
    BadArgument,
    CallsNotStored,
    ItemWorked,
    PapayyaAPIError,
    WrongState,
)

NOT_STORED = "These items cannot be replayed, since their calls were not stored whole. Run their code again."

_COPIED = ("agent", "item_id", "partition_key", "parent_run_id", "metadata", "model", "max_steps")


def reusable(db: sa.Connection, id: str, before: int) -> list[str]:
    """The encoded entries of the `ok` steps before a position, by each label's latest execution."""
    return [
        step.entry
        for step in _latest(db, id, steps.c.entry)
        if step.outcome == "ok" and step.position < before
    ]


def _latest(db: sa.Connection, id: str, *more: sa.Column[str]) -> list[sa.Row[*tuple[object, ...]]]:
    query = sa.select(steps.c.position, steps.c.label, steps.c.outcome, *more).order_by(steps.c.position)
    found = {
        step.label: step for step in db.execute(query.where(steps.c.item == id, steps.c.outcome.is_not(None)))
    }
    return sorted(found.values(), key=lambda step: step.position)


def _refusal_of(db: sa.Connection, source: ItemRow, *, force: bool) -> str | None:
    root = item_rows.get(db, source.replay_root) if source.replay_root else None
    if source.superseded or (root and root.superseded):
        return (
            f"Cannot replay item {source.id!r}: its input is out of date, because its row has since been "
            "edited or removed. Use the item that its run now has for that row."
        )
    if source.status not in (*FINISHED, "quarantine"):
        remedy = "Resume it instead." if source.status == ItemStatus.PAUSED else "Wait for it to finish."
        return f"Cannot replay item {source.id!r}: it is {source.status}. {remedy}"
    if not force and source.status == ItemStatus.COMPLETED and source.outcome == "ok":
        raise ItemWorked(source.id)
    if not force and source.replayed_by is not None:
        return f"Item {source.id!r} was already replayed as {source.replayed_by!r}. Replay that one instead."
    return None


def check_stored(db: sa.Connection, slice: Slice) -> None:
    """Refuse a slice that has items, but none whose call was stored whole."""
    one = sa.select(table.c.id).where(*slice.conditions).limit(1)
    stored = sa.exists().where(item_values.c.item == table.c.id, item_values.c.input.is_not(None))
    if db.scalar(one.where(stored, item_rows.HAS_REPLAY_STYLE)) is None and db.scalar(one) is not None:
        raise CallsNotStored


def replay(
    db: sa.Connection,
    id: str,
    *,
    task_queue: str,
    run_id: str | None = None,
    turn: int | None = None,
    queue_position: int | None = None,
    from_step: str | int | None = None,
    fresh: bool = False,
    force: bool = False,
    direct: bool = True,
) -> tuple[ItemRow, int]:
    """The new item, and how many steps it may reuse. Without a `run_id` it is a run of one."""
    source = item_rows.lock(db, id)
    if refusal := _refusal_of(db, source, force=force):
        raise WrongState(refusal)
    input = item_rows.values_of(db, id).input
    if input is None or source.replay_style is None:
        raise WrongState(
            f"No worker can replay item {id!r}, since its call was not stored whole. Run its code again."
        )
    recorded = _latest(db, id)
    before = 0 if fresh else _cut(db, source, from_step)
    new_id = str(uuid.uuid4())
    row = ItemRow(
        id=new_id,
        run_id=run_id or new_id,
        status=ItemStatus.QUEUED,
        submitted=True,
        direct=direct,
        task_queue=task_queue,
        call_style=source.replay_style,
        turn=turn or queue_position,
        budget_nanos=source.budget_nanos,
        replayed_from=source.id,
        replay_root=source.replay_root or source.id,
        reuse_before=before,
        **{name: getattr(source, name) for name in _COPIED},
    )
    item_rows.create(db, row, input)
    if source.status == ItemStatus.QUARANTINE:  # Releasing it later would do its work a second time.
        source = item_rows.change_status(
            db, source, ItemStatus.CANCELLED, "replayed", quarantine_disposition="discarded", turn=None
        )
    item_rows.update(
        db, source, dlq_disposition="replayed", replayed_by=row.id, cluster=None, updated_at=source.updated_at
    )
    if source.replay_root is not None:  # It may have been retried since, and is the same work.
        retried = (
            table.c.id == source.replay_root,
            table.c.status == ItemStatus.FAILED,
            table.c.replayed_by.is_(None),
        )
        db.execute(
            table.update().where(*retried),
            {"dlq_disposition": "replayed", "replayed_by": row.id, "cluster": None},
        )
    run_rows.mark_undelivered(db, source.run_id)
    return row, sum(step.outcome == "ok" and step.position < before for step in recorded)


def replay_all(db: sa.Connection, run: run_rows.RunRow, turns: dict[str, int], *, fresh: bool) -> None:
    """Add a replay of each of these items to a run. One that cannot be replayed now is skipped."""
    assert run.task_queue is not None
    for id, turn in turns.items():
        source = item_rows.lock(db, id)
        if source.dlq_disposition is None:
            with contextlib.suppress(PapayyaAPIError):
                replay(
                    db,
                    id,
                    task_queue=run.task_queue,
                    run_id=run.id,
                    turn=turn,
                    fresh=fresh,
                    force=True,
                    direct=False,
                )


def _cut(db: sa.Connection, source: ItemRow, from_step: str | int | None) -> int:
    """The position of the first step that runs again."""
    if from_step is None:
        bad = (step.position for step in _latest(db, source.id) if step.outcome != "ok")
        return int(next(bad, source.last_position + 1))
    query = sa.select(steps.c.position, steps.c.label).where(steps.c.item == source.id)
    ended = db.execute(query.where(steps.c.outcome.is_not(None)).order_by(steps.c.position)).all()
    for number, step in reversed(list(enumerate(ended, 1))):
        if from_step in (number, step.label):
            return int(step.position)
    labels = ", ".join(step.label for step in ended[:20]) or "none"
    raise BadArgument(f"Item {source.id!r} has no step {from_step!r}. Its steps are: {labels}.")


def dismiss_replays(db: sa.Connection, id: str) -> None:
    """The item itself is being run again, so its replays that did not work need nobody any more."""
    stale = table.update().where(
        table.c.replay_root == id, table.c.status.in_(FINISHED), table.c.cluster.is_not(None)
    )
    db.execute(stale, {"cluster": None, "dlq_disposition": "skipped"})


def current_version(db: sa.Connection, row: ItemRow) -> ItemRow:
    """The latest replay of this item that completed, else one that is unfinished, else the item itself."""
    best: ItemRow = row
    while row.replayed_by is not None and (later := item_rows.get(db, row.replayed_by)):
        row = later
        if row.status == ItemStatus.COMPLETED or (row.status in OPEN and best.status != ItemStatus.COMPLETED):
            best = row
    return best
