"""What each button does. A button acts only on what its page showed, and its notice says what that was."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from papayya._fences import Fence
from papayya._statuses import RAN_TO_END, ItemStatus
from papayya._util.display_text import counted, cut
from papayya.client._queries.edit_check import UNCHECKED
from papayya.client._queries.typed_answers import data_from
from papayya.client.ledger_values import Approval, ItemRow, RunRow
from papayya.dashboard import reasons, value_text
from papayya.dashboard.page_request import PageRequest
from papayya.dashboard.renderer import actions_for, short_id
from papayya.errors import BadArgument, CapReached, PapayyaAPIError, WrongState

_MAX_PER_PRESS = 500
"""How many of a cluster's items or runs one press handles, where each needs a call of its own."""
_PAST_TENSE = {
    "resume": "Resumed",
    "replay": "Replayed",
    "dismiss": "Dismissed",
    "release": "Released",
    "discard": "Discarded",
    "cancel": "Cancelled",
}
_STATE_WORDS: dict[str, str] = {"skipped": "dismissed", ItemStatus.QUARANTINE: "in quarantine"}
_TRIAGE_METHODS = {"resume": "retry", "release": "retry", "discard": "dismiss"}
"""The method of `client.triage` for each action that has none of its own name."""


@dataclass(frozen=True)
class Notice:
    """What the page shows after a press."""

    text: str
    tone: Literal["ok", "waiting", "failed"] = "ok"
    """`waiting` means that the action is not wholly done, and `failed` that it was refused."""


async def approve(request: PageRequest) -> Notice:
    client = request.client
    row = await client.item_views.row(request["id"])
    call = await client.item_views.approval(row.id, request["call"])
    with _refusals_prefixed(f"Did not approve {call.tool} on {_item_name(row)}."):
        edit = _edited_arguments(request, call)
        if call.needs_name and request.name is None:
            raise BadArgument("This agent requires a named approver, so fill in your name.")
        await client.items.approve(row.id, call.call_id, arguments=edit, by=request.by)
        is_accepted = edit is None or await client.edit_check.is_accepted(row.id, call.call_id)
    arguments = _on_one_line(call.arguments if edit is None else json.dumps(edit, ensure_ascii=False))
    text = f"Approved {call.tool} {arguments}{'' if edit is None else ', as edited,'} on {_item_name(row)}."
    text += await _detached_note(request, row.id)
    return Notice(text) if is_accepted else Notice(f"{text} {UNCHECKED}", "waiting")


async def reject(request: PageRequest) -> Notice:
    row = await request.client.item_views.row(request["id"])
    call = await request.client.item_views.approval(row.id, request["call"])
    what = f"{call.tool} {_on_one_line(call.arguments)} on {_item_name(row)}"
    with _refusals_prefixed(f"Did not reject {what}."):
        message = request.get("message")
        await request.client.items.reject(row.id, call.call_id, message=message, by=request.by)
    return Notice(f"Rejected {what}.{await _detached_note(request, row.id)}")


async def answer(request: PageRequest) -> Notice:
    client, question_id = request.client, request["question"]
    row, text = await client.item_views.row(request["id"]), request["answer"].replace("\r\n", "\n")
    schemas = [
        wait["schema"] for wait in (await client.items.get(row.id))["waits"] if wait["id"] == question_id
    ]
    with _refusals_prefixed(f"Did not answer {_item_name(row)}."):
        data = data_from(text, next(iter(schemas), None))
        await client.items.answer(row.id, data, question_id=question_id, by=request.by)
    return Notice(f"Answered {_item_name(row)}: {cut(text, 160)}.{await _detached_note(request, row.id)}")


async def resume_run(request: PageRequest) -> Notice:
    run = (await request.client.run_views.summary(request["id"])).run
    with _refusals_prefixed(f"Did not resume {_run_name(run)}."):
        if request.get("fence") not in (None, run.fence):
            raise WrongState(
                f"It has changed. {reasons.explain(run.pause_reason, run.fence) or 'It is not paused.'}"
            )
        await request.client.runs.resume(run.id, budget_usd=(budget := _budget(request)), by=request.by)
    cap = "" if budget is None else f", with a cap of ${budget:,.12g}"
    again = "" if run.task_queue else " It goes on when the program that ran it is started again."
    return Notice(f"Resumed {_run_name(run)}{cap}.{again}")


async def cancel_run(request: PageRequest) -> Notice:
    summary = await request.client.run_views.summary(request["id"])
    with _refusals_prefixed(f"Did not cancel {_run_name(summary.run)}."):
        # The button is shown only for a run whose caller left before the end.
        if summary.has_live_caller or summary.run.exhausted:
            raise WrongState(f"It has been continued, and is now {summary.status}.")
        await request.client.runs.cancel(summary.run.id, by=request.by)
    return Notice(f"Cancelled {_run_name(summary.run)}.")


async def resume_agent(request: PageRequest) -> Notice:
    resumed = await request.client.agents.resume(request["id"], by=request.by)
    return Notice(f"Resumed agent {cut(request['id'], 60)}, and {counted(resumed['resumed_items'], 'item')}.")


async def act_on_item(request: PageRequest) -> Notice:
    """The field `shown` is the cluster that the item was in when its page was rendered."""
    action, row = _action(request), await request.client.item_views.row(request["id"])
    with _refusals_prefixed(f"Did not {action} {_item_name(row)}."):
        if request.get("shown") not in (None, row.cluster):
            state = row.dlq_disposition or row.status
            now = _STATE_WORDS.get(state, state)
            raise WrongState(f"It has changed, and is now {now}. {cut(reasons.reason_of(row), 200)}".strip())
        options = {"budget_usd": _budget(request)} if action == "resume" else {}
        await getattr(request.client.items, action)(row.id, by=request.by, **options)
    return Notice(f"{_PAST_TENSE[action]} {_item_name(row)}.{await _detached_note(request, row.id)}")


async def act_on_cluster(request: PageRequest) -> Notice:
    """The field `shown` identifies the items that the cluster had when its page was rendered."""
    action, id = _action(request), request["id"]
    if (cluster := await request.client.inbox_views.cluster(id)) is None:
        raise WrongState("No item has that problem any more.")
    # The triage methods choose by the cluster's kind. Without this check, Dismiss could discard items.
    if action not in actions_for(row := cluster.example):
        raise WrongState(f"None of these items can be {_PAST_TENSE[action].lower()}.")
    if action == "resume" and row.fence == Fence.CAP:
        raise WrongState("Their run's cap holds these items. Raise the cap on the run's page.")
    # Dismissing items, or replaying those of a run, is quick however many there are.
    is_of_run = row.status in RAN_TO_END and row.run_id != row.id
    limit = None if action == "dismiss" or (action == "replay" and is_of_run) else _MAX_PER_PRESS
    options = {"budget_usd": _budget(request)} if action == "resume" else {}
    method = getattr(request.client.triage, _TRIAGE_METHODS.get(action, action))
    result = await method(id, shown=request["shown"], limit=limit, by=request.by, **options)
    agent, cause = cut(result["agent"], 60), cut(reasons.reason_of_cluster(row, cluster.tally.items), 160)
    text = f"{_PAST_TENSE[action]} {counted(result['count'], 'item')} of {agent}."
    text += " A worker runs replays." if action == "replay" else ""
    text += f" The cause was: {cause}" if cause else ""
    if not result["remaining"]:
        return Notice(text)
    why = next(iter(result["refusals"]), "Press again for more.")
    return Notice(f"{text} {result['remaining']:,} left. {why}", "waiting")


def _action(request: PageRequest) -> str:
    if (action := request["action"]) not in _PAST_TENSE:
        raise BadArgument(f"There is no action {action!r}.")
    return action


def _budget(request: PageRequest) -> float | None:
    try:
        return None if (text := request.get("budget")) is None else float(text)
    except ValueError:
        raise BadArgument("A budget is a number of dollars, such as 2.50.") from None


def _edited_arguments(request: PageRequest, call: Approval) -> dict[str, Any] | None:
    """The arguments in the form, or `None` if they are still the model's own."""
    if "arguments" not in request.fields:
        return None
    try:
        edit = json.loads(request["arguments"])
    except (ValueError, RecursionError) as error:
        raise BadArgument(f"The edited arguments must be one JSON object: {error}.") from None
    if not isinstance(edit, dict):
        raise BadArgument("The edited arguments must be one JSON object.")
    # They are compared as text, because `True == 1` in Python.
    return None if json.dumps(edit) == json.dumps(json.loads(call.arguments)) else edit


def _on_one_line(arguments: str) -> str:
    """The start of a call's arguments, with a space for each line break in their text."""
    return cut(" ".join(line.strip() for line in value_text.with_lines(arguments).split("\n")), 160)


def _item_name(row: ItemRow) -> str:
    return f"item {cut(row.item_id, 36) if row.item_id else short_id(row.id)}"


def _run_name(run: RunRow) -> str:
    return f"run {cut(run.name, 60) if run.name else short_id(run.id)} of {cut(run.agent, 60)}"


@contextlib.contextmanager
def _refusals_prefixed(sentence: str) -> Iterator[None]:
    """Start the message of any refusal with a sentence that says what was not done."""
    try:
        yield
    except PapayyaAPIError as error:
        if isinstance(error, CapReached):  # The client's remedy names a Python argument.
            error = error.with_remedy("Resume it with a higher one.")
        raise PapayyaAPIError(error.status, f"{sentence} {error}") from None


async def _detached_note(request: PageRequest, id: str) -> str:
    """A sentence on what the item still waits for, if its caller has gone. Otherwise it is empty."""
    if not (row := await request.client.item_views.row(id)).detached:
        return ""
    return f" It goes on once {'a worker has its agent, or ' if row.offered else ''}its caller comes back."
