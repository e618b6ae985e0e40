"""What waits for a person, and the buttons that deal with it. Each button gives the sentence to show."""

import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

import sqlalchemy as sa

from papayya.activities.steering import for_each
from papayya.dashboard.asking import Asking
from papayya.db import approvals, items, runs, summaries, triage
from papayya.db.items import ItemRow
from papayya.db.runs import PAUSED
from papayya.db.tables import items as table
from papayya.db.tables import runs as runs_table
from papayya.db.triage import Slice
from papayya.durable.records import item_record
from papayya.errors import PapayyaAPIError
from papayya.fences import CAP
from papayya.showing import counted
from papayya.threads import result_of

SHOWN = 50
AT_ONE_PRESS = 500
"""Where a cluster's items are dealt with one by one."""
BY = "dashboard"

_PAUSED_RUNS = sa.select(runs_table.c.id).where(PAUSED)


def size(db: sa.Connection) -> int:
    """Items that wait for approval, other clusters, and paused runs."""
    others = sa.select(sa.func.count(table.c.cluster.distinct())).where(
        *Slice(kind="all").conditions, table.c.approvals.is_(None), table.c.fence.is_distinct_from(CAP)
    )
    return (
        triage.total(db, Slice(kind="approval"))
        + (db.scalar(others) or 0)
        + len(db.execute(_PAUSED_RUNS).all())
    )


async def page(asking: Asking) -> dict[str, Any]:
    waiting = Slice(kind="approval")
    rows = await asking.read(triage.page, waiting, before=asking.number("before"), limit=SHOWN + 1)
    paused = [await asking.sum(summaries.summary, id) for id in await asking.read(_paused_runs)]
    clusters = [
        each
        for kind in ("quarantine", "paused", "dlq")
        for each in await asking.sum(triage.clusters, Slice(kind=kind), SHOWN)
    ]
    return {
        "approvals": await asking.read(_with_requests, rows[:SHOWN]),
        "approval_count": await asking.read(triage.total, waiting),
        "older": rows[SHOWN - 1].number if len(rows) > SHOWN else None,
        "paused": [each for each in paused if each and each.status not in summaries.FINISHED],
        "clusters": [each for each in clusters if each.example.fence != CAP],  # Their runs are shown instead.
    }


async def cluster(asking: Asking) -> dict[str, Any]:
    members = Slice(cluster=asking["id"] or "none", kind="all")
    found = await asking.read(triage.page, members, before=asking.number("before"), limit=SHOWN + 1)
    return {
        "clusters": await asking.sum(triage.clusters, members, 1),
        "items": found[:SHOWN],
        "older": found[SHOWN - 1].number if len(found) > SHOWN else None,
        "id": asking["id"],
    }


def _paused_runs(db: sa.Connection) -> list[str]:
    return list(db.scalars(_PAUSED_RUNS.order_by(runs_table.c.created_at.desc()).limit(SHOWN)))


def _with_requests(db: sa.Connection, rows: list[ItemRow]) -> list[Any]:
    found = items.with_values(db, [row.id for row in rows])
    return [item_record(row, stored, None, approvals.pending(db, row.id)) for row, stored in found]


async def approve(asking: Asking) -> str:
    edit = None
    if "arguments" in asking.fields:
        with contextlib.suppress(ValueError, RecursionError):
            edit = json.loads(asking["arguments"])
        if not isinstance(edit, dict):
            raise PapayyaAPIError(400, "The edited arguments must be one JSON object. Nothing was approved.")
    await asking.client.items.approve(asking["id"], asking["call"], arguments=edit, by=BY)
    return f"Approved.{await _who_goes_on(asking, asking['id'])}"


async def reject(asking: Asking) -> str:
    await asking.client.items.reject(asking["id"], asking["call"], message=asking.get("message"), by=BY)
    return f"Rejected.{await _who_goes_on(asking, asking['id'])}"


async def resume_run(asking: Asking) -> str:
    await asking.client.runs.resume(asking["id"], budget_usd=_budget(asking))
    run = await asking.read(runs.get, asking["id"])
    return "Resumed the run." + (
        "" if run is None or run.task_queue else " Run its command or code again to continue it."
    )


async def resume_agent(asking: Asking) -> str:
    resumed = await asking.client.agents.resume(asking["id"])
    return f"Resumed the agent, and {counted(resumed['resumed_items'], 'item')}."


async def act_on_item(asking: Asking) -> str:
    done = await _act(asking, asking["id"], asking["action"])
    return f"{done} the item.{await _who_goes_on(asking, asking['id'])}"


async def act_on_cluster(asking: Asking) -> str:
    action, members = asking["action"], Slice(cluster=asking["id"] or "none", kind="all")
    if not (total := await asking.read(triage.total, members)):
        raise PapayyaAPIError(409, "No item has that problem any more.")
    _check(action)
    if action == "dismiss":
        dismissed = asking.ledger.write(
            triage.dispose_all, Slice(cluster=members.cluster, kind="dlq"), "skipped"
        )
        return f"Dismissed {counted(await result_of(dismissed), 'item')}."
    done, refusals = 0, []
    if action == "replay":  # A run's items are replayed as a run, under its cap.
        for id in await asking.read(_runs_in, members):
            try:
                replay = await asking.client.runs.replay(id, cluster=members.cluster)
                done += replay["item_count"]
            except PapayyaAPIError as error:
                refusals.append(error)

    async def act(row: ItemRow) -> None:
        nonlocal done
        try:
            await _act(asking, row.id, action)
            done += 1
        except PapayyaAPIError as error:
            refusals.append(error)

    left = await asking.read(triage.page, members, limit=AT_ONE_PRESS)
    await for_each(
        (row for row in left if action != "replay" or row.run_id == row.id or row.status in items.OPEN), act
    )
    if not done:
        raise (
            refusals[0]
            if refusals
            else PapayyaAPIError(409, f"None of these items can be {_DONE[action].lower()}.")
        )
    rest = (
        f" {total - done:,} are left. {refusals[0] if refusals else 'Press again for more.'}"
        if done < total
        else ""
    )
    return f"{_DONE[action]} {counted(done, 'item')}.{rest}" + (
        " A worker runs replays." if action == "replay" else ""
    )


_DONE = {
    "resume": "Resumed",
    "replay": "Replayed",
    "dismiss": "Dismissed",
    "release": "Released",
    "discard": "Discarded",
    "cancel": "Cancelled",
}


def _check(action: str) -> None:
    if action not in _DONE:
        raise PapayyaAPIError(400, f"There is no action {action!r}.")


async def _act(asking: Asking, id: str, action: str) -> str:
    _check(action)
    method: Callable[..., Awaitable[object]] = getattr(asking.client.items, action)
    await method(id, **({"budget_usd": _budget(asking)} if action == "resume" else {}))
    return _DONE[action]


def _runs_in(db: sa.Connection, members: Slice) -> list[str]:
    query = sa.select(table.c.run_id).where(*members.conditions, table.c.run_id != table.c.id)
    query = query.where(table.c.status.in_(items.FINISHED)).distinct()
    return list(db.scalars(query.limit(AT_ONE_PRESS)))


def _budget(asking: Asking) -> float | None:
    try:
        return None if (text := asking.get("budget")) is None else float(text)
    except ValueError:
        raise PapayyaAPIError(400, "A budget is a number of dollars, such as 2.50.") from None


async def _who_goes_on(asking: Asking, id: str) -> str:
    if (row := await asking.read(items.get, id)) is None or not row.detached:
        return ""
    return (
        " It goes on once "
        + ("a worker has its agent, or " if row.offered else "")
        + "its caller comes back."
    )
