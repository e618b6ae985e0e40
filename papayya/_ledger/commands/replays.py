"""Replays an item: makes a new item with the same input, which may reuse the steps that worked."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from papayya._ledger.commands import decisions
from papayya._ledger.ownership import hosts
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import decision_rows, item_rows, map_rows, run_rows, wait_rows
from papayya._ledger.tables import item_values, items, steps
from papayya._statuses import FINISHED, OPEN, ItemStatus, Outcome
from papayya.errors import BadArgument, CallsNotStored, ItemWorked, Refusal, WrongState

_COPIED = ("agent", "item_id", "partition_key", "metadata", "model", "max_steps", "streams")


def steps_of(db: sa.Connection, id: str) -> list[tuple[int, str, str]]:
    """Return the position, the outcome and the encoded entry of each of an item's steps, in order."""
    return [(step.position, step.outcome, step.entry) for step in _latest_steps(db, id, steps.c.entry)]


def _ended_steps(db: sa.Connection, id: str, *more: sa.Column[str]) -> list[Any]:
    query = sa.select(steps.c.position, steps.c.label, steps.c.outcome, *more).order_by(steps.c.position)
    return list(db.execute(query.where(steps.c.item == id, steps.c.outcome.is_not(None))))


def _latest_steps(db: sa.Connection, id: str, *more: sa.Column[str]) -> list[Any]:
    """Return the latest execution of each of the item's steps, in order."""
    latest = {step.label: step for step in _ended_steps(db, id, *more)}
    return sorted(latest.values(), key=lambda step: step.position)


def _check_replayable(
    db: sa.Connection, source: item_rows.ItemRow, *, force: bool, may_have_worked: bool = False
) -> None:
    id, root = source.id, item_rows.get(db, source.replay_root) if source.replay_root else None
    if source.superseded or (root and root.superseded):
        raise WrongState(
            f"Cannot replay item {id!r}: its input is out of date, because its row has since been "
            "edited or removed. Use the item that its run now has for that row."
        )
    if source.status not in (*FINISHED, ItemStatus.QUARANTINE):
        remedy = "Resume it instead." if source.status == ItemStatus.PAUSED else "Wait for it to finish."
        raise WrongState(f"Cannot replay item {id!r}: it is {source.status}. {remedy}")
    if source.worked and not (force or may_have_worked):
        raise ItemWorked(id)
    if not force and (later := source.replayed_by) is not None:
        raise WrongState(f"Item {id!r} was already replayed as {later!r}. Replay that one instead.")


def check_stored(db: sa.Connection, slice: Slice) -> None:
    """Raise `CallsNotStored` if the slice has items, but no worker could rebuild the call of any."""
    if slice.run_id and (run := run_rows.get(db, slice.run_id)) and run.parent_id:
        raise WrongState(f"Run {run.id!r} has the children of item {run.parent_id!r}. Replay that item.")
    one = sa.select(items.c.id).where(*slice.conditions).limit(1)
    stored = sa.exists().where(item_values.c.item == items.c.id, item_values.c.input.is_not(None))
    if db.scalar(one.where(stored, item_rows.HAS_REPLAY_STYLE)) is None and db.scalar(one) is not None:
        raise CallsNotStored


def replay(
    db: sa.Connection,
    id: str,
    *,
    task_queue: str,
    run_id: str | None = None,
    queue_position: int | None = None,
    from_step: str | int | None = None,
    fresh: bool = False,
    force: bool = False,
    direct: bool = True,
    by: str | None = None,
) -> tuple[item_rows.ItemRow, int]:
    """Queue a replay of an item. Returns the new item, and how many steps it may reuse.

    The replay reuses the steps before `from_step`, which is a label or a number and defaults to the
    first step that did not work. With `fresh` it reuses none. Without a `run_id` it is a run of one.
    Unless `force` is set, an item that worked or was already replayed is refused. A child is replayed by
    replaying its furthest ancestor from that child on, and it is that replay which is returned.
    """
    source = item_rows.lock(db, id)
    _check_replayable(db, source, force=force)
    chosen = {id: _first_to_redo(db, source, from_step=from_step, fresh=fresh)}
    while source.parent_id is not None:
        child, source = source, item_rows.lock(db, source.parent_id)
        call = map_rows.get(db, child.run_id)
        assert call is not None
        try:
            _check_replayable(db, source, force=force, may_have_worked=True)
        except WrongState as error:
            raise WrongState(f"Item {id!r} is replayed with its parent. {error.message}") from None
        chosen[source.id] = min(_first_to_redo(db, source), _end_of(db, source, call))
    id, before = source.id, chosen[source.id]
    input = item_rows.values_of(db, id).input
    if input is None or source.replay_style is None:
        raise WrongState(
            f"No worker can replay item {id!r}, since its call was not stored whole. Run its code again."
        )
    new_id = str(uuid.uuid4())
    row = item_rows.ItemRow(
        id=new_id,
        run_id=run_id or new_id,
        status=ItemStatus.QUEUED,
        submitted=True,
        direct=direct,
        task_queue=task_queue,
        call_style=source.replay_style,
        queue_position=queue_position,
        budget_nanos=source.budget_nanos,
        replayed_from=source.id,
        replay_root=source.replay_root or source.id,
        reuse_before=before,
        parent_run_id=source.parent_run_id,
        **{name: getattr(source, name) for name in _COPIED},
    )
    _close_descendants(db, source, by)
    item_rows.create(db, row, input)
    _carry_over(db, source, row, chosen)
    if source.status == ItemStatus.QUARANTINE:  # Releasing it later would do its work a second time.
        source = decisions.cancel(db, source, "replayed", by=by, quarantine_disposition="discarded")
    replayed = {"dlq_disposition": "replayed", "replayed_by": row.id, "cluster": None}
    item_rows.update(db, source, **replayed, updated_at=source.updated_at)
    if source.replay_root is not None:  # The original may have failed again since, and is the same work.
        root = items.update().filter_by(id=source.replay_root, status=ItemStatus.FAILED, replayed_by=None)
        db.execute(root, replayed)
    run_rows.mark_undelivered(db, source.run_id)
    for each in chosen:
        decision_rows.add(db, each, "replay", by)
    return row, sum(step.outcome == Outcome.OK and step.position < before for step in _latest_steps(db, id))


def _first_to_redo(
    db: sa.Connection, source: item_rows.ItemRow, *, from_step: str | int | None = None, fresh: bool = False
) -> int:
    """The position of the first step that a replay does not reuse."""
    if fresh or from_step is not None:
        return 0 if fresh or from_step is None else _position_of(db, source.id, from_step)
    first_bad = (step.position for step in _latest_steps(db, source.id) if step.outcome != Outcome.OK)
    return int(next(first_bad, source.last_position + 1))


def _end_of(db: sa.Connection, parent: item_rows.ItemRow, call: map_rows.MapRow) -> int:
    """The position at which a call of `map` ended among its parent's steps, or would have."""
    query = sa.select(sa.func.max(steps.c.position)).filter_by(item=parent.id, label=call.step)
    return db.scalar(query) or parent.last_position + 1


def _close_descendants(db: sa.Connection, source: item_rows.ItemRow, by: str | None) -> None:
    """Cancel the descendants that are still open, as the replay will do their work. Raises `WrongState`."""
    still_open = list(_open_descendants(db, source))
    for child in still_open:  # Check them all first: a replay of many items goes on after a refusal.
        if child.host_id is not None and hosts.is_alive(db, child.host_id):
            raise WrongState(f"Child item {child.id!r} is still running. Wait for it, or cancel it.")
    for child in still_open:
        decisions.apply_from_client(db, child.id, decisions.Decision("cancel", "its parent was replayed", by))


def _open_descendants(db: sa.Connection, parent: item_rows.ItemRow) -> Iterator[item_rows.ItemRow]:
    """The item's descendants that have not finished, with each child before its parent."""
    for child in item_rows.search(db, where=map_rows.is_child_of(parent.id)) if parent.child_run else ():
        yield from _open_descendants(db, child)
        if child.status in OPEN:
            yield child


def _carry_over(
    db: sa.Connection, source: item_rows.ItemRow, replay: item_rows.ItemRow, chosen: dict[str, int]
) -> None:
    """Give a replay its events, and the children of the calls of `map` that no repeated step comes before.

    A child that worked is copied with its output, at no cost. Any other becomes a replay, and so does each
    that is `chosen`, which gives the position of its first step to run again.
    """
    wait_rows.copy_unused_events(db, source.id, replay)
    for call in map_rows.of_parent(db, source.id) if source.child_run else ():
        run = run_rows.get(db, call.run_id)
        if run is None or _end_of(db, source, call) > replay.reuse_before:
            continue
        run_id = map_rows.run_id_for(replay.id, call.call_key)
        run_rows.create(db, run_rows.RunRow(id=run_id, agent=run.agent, parent_id=replay.id, exhausted=True))
        map_rows.save(db, map_rows.MapRow(run_id=run_id, call_key=call.call_key, step=call.step))
        item_rows.update(db, replay, child_run=run_id)
        for position, child in enumerate(reversed(item_rows.search(db, run_id=run.id, superseded=False))):
            is_kept = child.worked and child.id not in chosen
            copy = item_rows.ItemRow(
                id=map_rows.child_id_for(run_id, child.element_key or ""),
                run_id=run_id,
                parent_id=replay.id,
                root_id=replay.root_id or replay.id,
                element_key=child.element_key,
                status=ItemStatus.COMPLETED if is_kept else ItemStatus.QUEUED,
                queue_position=None if is_kept else position,
                task_queue=replay.task_queue,
                replayed_from=child.id,
                reuse_before=0 if is_kept else chosen.get(child.id, _first_to_redo(db, child)),
                parent_run_id=replay.run_id,
                **{name: getattr(child, name) for name in _COPIED},
            )
            stored = item_rows.values_of(db, child.id)
            item_rows.create(db, copy, stored.input)
            if is_kept:
                item_rows.set_result(db, copy.id, stored)
            else:
                _carry_over(db, child, copy, chosen)


def replay_all(
    db: sa.Connection, run: run_rows.RunRow, positions: dict[str, int], *, fresh: bool, by: str | None
) -> None:
    """Add a replay of each item to a run, at the given queue position. Skips any that cannot be replayed."""
    assert run.task_queue is not None
    add = functools.partial(replay, db, task_queue=run.task_queue, run_id=run.id, force=True, direct=False)
    for id, position in positions.items():
        if item_rows.lock(db, id).dlq_disposition is None:
            with contextlib.suppress(Refusal):
                add(id, queue_position=position, fresh=fresh, by=by)


def _position_of(db: sa.Connection, id: str, wanted: str | int) -> int:
    """Find the last step that has this label, or the step that has this number, counting from 1."""
    ended = _ended_steps(db, id)
    for number, step in reversed(list(enumerate(ended, 1))):
        if wanted in (number, step.label):
            return int(step.position)
    labels = ", ".join(step.label for step in ended[:20]) or "none"
    raise BadArgument(f"Item {id!r} has no step {wanted!r}. Its steps are: {labels}.")


def dismiss_replays(db: sa.Connection, id: str) -> None:
    """Take an item's finished replays out of triage, because the item itself is being run again."""
    in_triage = items.c.replay_root == id, items.c.status.in_(FINISHED), items.c.cluster.is_not(None)
    db.execute(items.update().where(*in_triage), {"cluster": None, "dlq_disposition": "skipped"})


def current_version(db: sa.Connection, row: item_rows.ItemRow) -> item_rows.ItemRow:
    """Return the item's latest completed replay, else its latest open replay, else the item itself."""
    best: item_rows.ItemRow = row
    while row.replayed_by is not None and (later := item_rows.get(db, row.replayed_by)):
        row = later
        if row.status == ItemStatus.COMPLETED or (row.status in OPEN and best.status != ItemStatus.COMPLETED):
            best = row
    return best


def reused_every_step(db: sa.Connection, run_id: str) -> bool:
    """Whether a run's items have steps of their user's, and took all of them over from other items."""
    own = (items.c.run_id == run_id) & (steps.c.item == items.c.id) & ~steps.c.label.startswith("papayya.")
    was_run = ~steps.c.entry.contains('"reused_from":')
    return item_rows.exist(db, own) and not item_rows.exist(db, own & was_run)
