"""What each button does. A button acts only on what its page showed, and its notice says what that was."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from papayya._control.operator_actions import for_each
from papayya._ledger.reports import summaries, triage
from papayya._ledger.reports.triage import Slice
from papayya._ledger.rows import approval_rows, item_rows
from papayya._ledger.rows.approval_rows import Approval
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.run_rows import RunRow
from papayya._ledger.tables import items as table
from papayya._util.display_text import counted, cut
from papayya._util.threads import result_of
from papayya.client._queries import edit_check
from papayya.client.resources.runs import replay_slice
from papayya.dashboard.page_request import PageRequest
from papayya.dashboard.renderer import short
from papayya.errors import PapayyaAPIError

AT_ONE_PRESS = 500
"""Where a cluster's items are dealt with one by one."""
BY = "dashboard"

_DONE = {
    "resume": "Resumed",
    "replay": "Replayed",
    "dismiss": "Dismissed",
    "release": "Released",
    "discard": "Discarded",
    "cancel": "Cancelled",
}


@dataclass(frozen=True)
class Notice:
    text: str
    tone: Literal["ok", "waiting", "failed"] = "ok"
    """`waiting` means that it is not wholly done, and `failed` that it was refused."""


async def approve(asking: PageRequest) -> Notice:
    row, request = await _request(asking)
    with _naming(f"Did not approve {request.tool} on {_item_name(row)}."):
        edit = _edit_of(asking, request)
        await asking.client.items.approve(row.id, request.call_id, arguments=edit, by=BY)
        is_settled = edit is None or await edit_check.is_accepted(asking.ledger, row.id, request.call_id)
    call = _call_name(request, request.arguments if edit is None else json.dumps(edit, ensure_ascii=False))
    text = f"Approved {call}{'' if edit is None else ', as edited,'} on {_item_name(row)}."
    text += await _who_goes_on(asking, row.id)
    return Notice(text) if is_settled else Notice(f"{text} {edit_check.UNCHECKED}", "waiting")


async def reject(asking: PageRequest) -> Notice:
    row, request = await _request(asking)
    what = f"{_call_name(request, request.arguments)} on {_item_name(row)}"
    with _naming(f"Did not reject {what}."):
        await asking.client.items.reject(row.id, request.call_id, message=asking.get("message"), by=BY)
    return Notice(f"Rejected {what}.{await _who_goes_on(asking, row.id)}")


async def resume_run(asking: PageRequest) -> Notice:
    run = await _run(asking)
    with _naming(f"Did not resume {_run_name(run)}."):
        if asking.get("fence") not in (None, run.fence):
            raise PapayyaAPIError(409, f"It has changed, and is now {run.pause_reason or 'not paused'}.")
        await asking.client.runs.resume(run.id, budget_usd=(budget := _budget(asking)))
    cap = "" if budget is None else f", with a cap of ${budget:,g}"
    again = "" if run.task_queue else " Run its command or code again to continue it."
    return Notice(f"Resumed {_run_name(run)}{cap}.{again}")


async def cancel_run(asking: PageRequest) -> Notice:
    run = await _run(asking)
    with _naming(f"Did not cancel {_run_name(run)}."):
        summary = await asking.read(summaries.summarise, run)
        if summary.has_live_caller or run.exhausted:  # Only a run that lacks its caller has this button.
            raise PapayyaAPIError(409, f"It has been continued, and is now {summary.status}.")
        await asking.client.runs.cancel(run.id)
    return Notice(f"Cancelled {_run_name(run)}.")


async def resume_agent(asking: PageRequest) -> Notice:
    resumed = await asking.client.agents.resume(asking["id"])
    return Notice(f"Resumed agent {cut(asking['id'], 60)}, and {counted(resumed['resumed_items'], 'item')}.")


async def act_on_item(asking: PageRequest) -> Notice:
    action, row = _action(asking), await _item(asking)
    with _naming(f"Did not {action} {_item_name(row)}."):
        if asking.get("shown") not in (None, row.cluster):
            now = ": ".join(filter(None, [row.dlq_disposition or row.status, row.reason]))
            raise PapayyaAPIError(409, f"It has changed, and is now {cut(now, 200)}.")
        await _act(asking, row.id, action)
    return Notice(f"{_DONE[action]} {_item_name(row)}.{await _who_goes_on(asking, row.id)}")


async def act_on_cluster(asking: PageRequest) -> Notice:
    action, cluster = _action(asking), Slice(cluster=asking["id"] or "none", kind="all")
    members = await asking.read(triage.as_shown, cluster, asking["shown"])
    rows = await asking.read(triage.page, members, limit=AT_ONE_PRESS)
    done, refusals = await _act_on_all(asking, action, members, rows)
    if not done:
        nothing = PapayyaAPIError(409, f"None of these items can be {_DONE[action].lower()}.")
        raise refusals[0] if refusals else nothing
    agent, cause = cut(rows[0].agent, 60), cut(rows[0].cause or "", 80)
    text = f"{_DONE[action]} {counted(done, 'item')} of {agent} ({cause})."
    text += " A worker runs replays." if action == "replay" else ""
    if left := len(members.numbers or ()) - done:
        return Notice(
            f"{text} {left:,} left. {refusals[0] if refusals else 'Press again for more.'}", "waiting"
        )
    return Notice(text)


async def _act_on_all(
    asking: PageRequest, action: str, members: Slice, rows: list[ItemRow]
) -> tuple[int, list[PapayyaAPIError]]:
    """Returns how many items were dealt with, and the refusals. `rows` are the first of the members."""
    if action == "dismiss":
        failed = dataclasses.replace(members, kind="dlq")
        return await result_of(asking.ledger.write(triage.dispose_all, failed, "skipped")), []
    done, refusals = 0, []
    if action == "replay":  # A run's items are replayed as a run, under its cap.
        rows = [row for row in rows if row.run_id == row.id or row.status in item_rows.OPEN]
        for own in await asking.read(_by_run, members):
            try:
                done += (await replay_slice(asking.project.settings, own))["item_count"]
            except PapayyaAPIError as error:
                refusals.append(error)

    async def act(row: ItemRow) -> None:
        nonlocal done
        try:
            await _act(asking, row.id, action)
            done += 1
        except PapayyaAPIError as error:
            refusals.append(error)

    await for_each(rows, act)
    return done, refusals


async def _act(asking: PageRequest, id: str, action: str) -> None:
    method: Callable[..., Awaitable[object]] = getattr(asking.client.items, action)
    await method(id, **({"budget_usd": _budget(asking)} if action == "resume" else {}))


def _by_run(db: sa.Connection, members: Slice) -> list[Slice]:
    """The finished members that belong to runs, as a slice for each run."""
    query = sa.select(table.c.run_id, table.c.number).where(
        *members.conditions, table.c.run_id != table.c.id, table.c.status.in_(item_rows.FINISHED)
    )
    numbers = collections.defaultdict(list)
    for id, number in db.execute(query):
        numbers[id].append(number)
    return [
        Slice(run_id=id, cluster=members.cluster, numbers=tuple(own), outcome="not_ok", finished=True)
        for id, own in list(numbers.items())[:AT_ONE_PRESS]
    ]


def _action(asking: PageRequest) -> str:
    if (action := asking["action"]) not in _DONE:
        raise PapayyaAPIError(400, f"There is no action {action!r}.")
    return action


def _budget(asking: PageRequest) -> float | None:
    try:
        return None if (text := asking.get("budget")) is None else float(text)
    except ValueError:
        raise PapayyaAPIError(400, "A budget is a number of dollars, such as 2.50.") from None


def _edit_of(asking: PageRequest, request: Approval) -> dict[str, Any] | None:
    """The arguments in the form, or `None` if they are still the model's own."""
    if "arguments" not in asking.fields:
        return None
    try:
        edit = json.loads(asking["arguments"])
    except (ValueError, RecursionError) as error:
        raise PapayyaAPIError(400, f"The edited arguments must be one JSON object: {error}.") from None
    if not isinstance(edit, dict):
        raise PapayyaAPIError(400, "The edited arguments must be one JSON object.")
    # They are compared as text, because Python takes true for 1.
    return None if json.dumps(edit) == json.dumps(json.loads(request.arguments)) else edit


async def _item(asking: PageRequest) -> ItemRow:
    if (row := await asking.read(item_rows.get, asking["id"])) is None:
        raise item_rows.unknown(asking["id"])
    return row


async def _request(asking: PageRequest) -> tuple[ItemRow, Approval]:
    row = await _item(asking)
    for request in await asking.read(approval_rows.of_item, row.id):
        if request.call_id == asking["call"]:
            return row, request
    raise PapayyaAPIError(404, f"Item {row.id!r} has not asked about a call {asking['call']!r}.")


async def _run(asking: PageRequest) -> RunRow:
    if (run := await asking.read(summaries.find, asking["id"])) is None:
        raise PapayyaAPIError(404, f"There is no run {asking['id']!r} in this ledger.")
    return run


def _call_name(request: Approval, arguments: str) -> str:
    return f"{request.tool} {cut(arguments, 160)}"


def _item_name(row: ItemRow) -> str:
    return f"item {cut(row.item_id, 36) if row.item_id else short(row.id)}"


def _run_name(run: RunRow) -> str:
    return f"run {cut(run.name, 60) if run.name else short(run.id)} of {cut(run.agent, 60)}"


@contextlib.contextmanager
def _naming(sentence: str) -> Iterator[None]:
    """Put a sentence before any refusal, to say what was not done."""
    try:
        yield
    except PapayyaAPIError as error:
        raise PapayyaAPIError(error.status, f"{sentence} {error}") from None


async def _who_goes_on(asking: PageRequest, id: str) -> str:
    if (row := await asking.read(item_rows.get, id)) is None or not row.detached:
        return ""
    return f" It goes on once {'a worker has its agent, or ' if row.offered else ''}its caller comes back."
