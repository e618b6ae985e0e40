"""Stores the tool calls that wait for approval, and each one's verdict. Callers lock the item first."""

import dataclasses
import json
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from papayya._ledger.ownership import hosts
from papayya._ledger.people_tables import approvals
from papayya._ledger.rows import item_rows, notification_rows, stream_rows
from papayya._ledger.rows.item_rows import ItemRow
from papayya._ledger.rows.schema_check import schema_problem
from papayya._statuses import FINISHED, ApprovalVerdict, ItemStatus
from papayya._util.clock import timestamp
from papayya.errors import BadArgument, NotFound, WrongState

STEPS = "steps"
"""The `agent_run` of a plain step's request. A decision for `always` covers that step in the whole item."""
_SHOWN = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Approval:
    """A request to approve one tool call, with its verdict once it has one."""

    call_id: str
    agent_run: str
    """The agent's run, within the item, that made the call. A decision for `always` covers that run."""
    agent: str
    tool: str
    arguments: str
    preview: str = "null"
    """The arguments, short and redacted, as JSON."""
    parameters: str = "{}"
    """The tool's JSON schema, so that an edit can be checked in a process that lacks the tool."""
    expires_at: float | None = None
    needs_name: bool = False
    """An approval that does not say who made it is refused."""
    verdict: ApprovalVerdict | None = None
    always: bool = False
    message: str | None = None
    edit: str | None = None
    """The arguments that a person gave, as JSON. On an open request, it is an edit that the tool refused."""
    decided_by: str | None = None
    request_id: str | None = None
    taken: bool = False
    """The body has acted on the verdict."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ruling:
    """A person's answer to a request for approval."""

    approve: bool
    call_id: str | None = None
    always: bool = False
    """Give the same answer to the other calls of this tool in the same run of the agent."""
    message: str | None = None
    edit: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateRuling(Ruling):
    """A ruling that waits in a `RunState`, where no decision carries the person's name yet."""

    by: str | None = None


NEEDS_NAME = "its agent requires a named approver. Give the person's name in the option 'by'."
"""The end of the refusal of an approval that names nobody."""


def names_someone(by: str | None) -> bool:
    return bool(by and by.strip())


def covers(always: Approval, *, needs_name: bool) -> bool:
    """Whether a decision for `always` also settles a later call of its tool."""
    return not needs_name or always.verdict != ApprovalVerdict.APPROVED or names_someone(always.decided_by)


_FIELDS = [field.name for field in dataclasses.fields(Approval)]
_OPEN = approvals.c.verdict.is_(None)


def of_item(db: sa.Connection, id: str, *conditions: sa.ColumnElement[bool]) -> list[Approval]:
    """Return the item's requests, in the order in which they were made."""
    query = sa.select(*(approvals.c[name] for name in _FIELDS)).where(approvals.c.item == id, *conditions)
    return [Approval(**found) for found in db.execute(query.order_by(approvals.c.position)).mappings()]


def get(db: sa.Connection, id: str, call_id: str) -> Approval | None:
    return next(iter(of_item(db, id, approvals.c.call_id == call_id)), None)


def pending(db: sa.Connection, id: str) -> list[Approval]:
    return of_item(db, id, _OPEN)


def add_requests(db: sa.Connection, row: ItemRow, requests: Sequence[Approval]) -> bool:
    """Store the requests that are new. Returns True if any of the requests already has a verdict."""
    known = {each.call_id: each for each in of_item(db, row.id)}
    position = db.scalar(sa.select(sa.func.max(approvals.c.position)).filter_by(item=row.id)) or 0
    always = {(each.agent_run, each.tool): each for each in known.values() if each.always}
    for request in requests:
        if request.call_id not in known:
            earlier = always.get((request.agent_run, request.tool))
            if earlier and covers(earlier, needs_name=request.needs_name):
                shared = {name: getattr(earlier, name) for name in ("verdict", "message", "decided_by")}
                request = dataclasses.replace(request, **shared)
            position += 1
            db.execute(approvals.insert(), {**vars(request), "item": row.id, "position": position})
            known[request.call_id] = request
            if request.verdict is None:
                _announce(db, row.id, request)
                call = {"call_id": request.call_id, "name": request.tool}
                call["arguments"] = json.loads(request.preview)
                notification_rows.add_for_item(db, "approval.waiting", row, call, request.expires_at)
    return any(known[request.call_id].verdict for request in requests)


def _announce(db: sa.Connection, id: str, request: Approval) -> None:
    call = {"call_id": request.call_id, "name": request.tool, "arguments": request.arguments}
    deadline = request.expires_at and timestamp(request.expires_at)
    stream_rows.append(db, id, {"type": "approval", **call, "agent": request.agent, "expires_at": deadline})


def _close(db: sa.Connection, id: str, which: sa.ColumnElement[bool], fields: dict[str, Any]) -> bool:
    """Give a verdict to the item's open requests that match. Returns False if there are none."""
    matching = approvals.update().where(approvals.c.item == id, _OPEN, which)
    call_ids = db.scalars(matching.values(fields).returning(approvals.c.call_id)).all()
    for call_id in call_ids:
        stream_rows.append(
            db, id, {"type": "approval_closed", "call_id": call_id, "state": fields["verdict"]}
        )
    return bool(call_ids)


def withdraw(db: sa.Connection, id: str, call_id: str) -> bool:
    """Delete an open request whose step will not be called after all. Returns False if there is none."""
    if not db.execute(approvals.delete().filter_by(item=id, call_id=call_id).where(_OPEN)).rowcount:
        return False
    stream_rows.append(db, id, {"type": "approval_closed", "call_id": call_id, "state": "withdrawn"})
    return True


def forget_if_expired(db: sa.Connection, id: str, call_id: str) -> None:
    """Delete a request whose expiry the body has acted on."""
    db.execute(
        approvals.delete().filter_by(item=id, call_id=call_id, verdict=ApprovalVerdict.EXPIRED, taken=True)
    )


def keep_only_steps(db: sa.Connection, id: str, call_ids: Collection[str]) -> bool:
    """Withdraw the requests of steps that the body no longer waits on. Returns False if there are none."""
    left = of_item(db, id, _OPEN, approvals.c.agent_run == STEPS, approvals.c.call_id.not_in(call_ids))
    for request in left:
        withdraw(db, id, request.call_id)
    return bool(left)


def any_decided(db: sa.Connection, id: str, call_ids: Collection[str]) -> bool:
    return item_rows.exist(db, (approvals.c.item == id) & approvals.c.call_id.in_(call_ids) & ~_OPEN)


def summary(waiting: Sequence[Approval]) -> str | None:
    """Encode `ItemRow.approvals`: the first few open requests, and the one that expires first."""
    expiring = (each for each in waiting if each.expires_at)
    soonest = min(expiring, key=lambda each: each.expires_at or 0, default=None)
    shown = [
        {
            "call_id": each.call_id,
            "name": each.tool,
            "agent": each.agent,
            "arguments": json.loads(each.preview),
            "expires_at": each.expires_at,
        }
        for number, each in enumerate(waiting)
        if number < _SHOWN or each is soonest
    ]
    return json.dumps(shown) if shown else None


def waiting_reason(waiting: Sequence[Approval]) -> str:
    return f"waiting for approval of {', '.join(list(dict.fromkeys(each.tool for each in waiting))[:_SHOWN])}"


def check_ruling(db: sa.Connection, row: ItemRow, ruling: Ruling, by: str | None) -> Approval:
    """Return the open request that a ruling is for. Raises a `Refusal` if the ruling can have no effect."""
    asked = of_item(db, row.id)
    still_open = ", ".join(each.call_id for each in asked if each.verdict is None and row.approvals)
    choices = f"It waits on: {still_open[:1000]}." if still_open else "It waits on none now."
    if not asked:
        raise WrongState(f"Item {row.id!r} has not asked for an approval. It is {row.status}.")
    if ruling.call_id is None and len(asked) > 1:
        raise BadArgument(f"Item {row.id!r} has asked more than once, so give a call_id. {choices}")
    request = next((each for each in asked if ruling.call_id in (None, each.call_id)), None)
    if request is None:
        raise NotFound(f"Item {row.id!r} has not asked about a call {ruling.call_id!r}. {choices}")
    call = f"Call {request.call_id!r} of {request.tool}"
    overdue = request.verdict is None and request.expires_at and request.expires_at <= hosts.now(db)
    if request.verdict == ApprovalVerdict.EXPIRED or overdue:
        raise WrongState(f"{call} has expired, and so was rejected.")
    if request.verdict is not None:
        who = f" by {request.decided_by}" if request.decided_by else ""
        raise WrongState(f"{call} was already {request.verdict}{who}. The first decision stands.")
    if row.status in FINISHED:
        raise WrongState(f"{call} is closed, because its item is {row.status}.")
    if ruling.approve and (objection := why_not_approvable(row)):
        raise WrongState(f"{call} cannot be approved. {objection}")
    if ruling.approve and request.needs_name and not names_someone(by):
        raise BadArgument(f"{call} still waits, because {NEEDS_NAME}")
    if ruling.edit is not None and (problem := _schema_problem(json.loads(ruling.edit), request.parameters)):
        raise BadArgument(edit_refusal(request.call_id, problem))
    return request


def why_not_approvable(row: ItemRow) -> str | None:
    """Return why none of this item's calls may be approved now. They can still be rejected."""
    if row.status == ItemStatus.QUARANTINE:
        return f"The item is in quarantine ({row.reason}). Release it first."
    if row.superseded:
        return "The item is superseded: its row has since been edited or removed."
    return None


def edit_refusal(call_id: str, problem: str) -> str:
    return f"The edit of call {call_id!r} was refused, and the request is still open: {problem}"


def _schema_problem(arguments: dict[str, Any], parameters: str) -> str | None:
    """Return how edited arguments break the tool's JSON schema, or `None` if they fit it."""
    schema = json.loads(parameters)
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    problem = schema_problem(arguments, schema)
    return problem and f"{problem}. An edit gives all the arguments."


def apply_ruling(db: sa.Connection, row: ItemRow, ruling: Ruling, by: str | None, request_id: str) -> str:
    """Apply a ruling and return its call's id, or raise as `check_ruling` does."""
    request = check_ruling(db, row, ruling, by)
    answer = ApprovalVerdict.APPROVED if ruling.approve else ApprovalVerdict.REJECTED
    verdict = {"verdict": answer, "message": ruling.message, "decided_by": by, "request_id": request_id}
    own = {**verdict, "always": ruling.always, "edit": ruling.edit}
    _close(db, row.id, approvals.c.call_id == request.call_id, own)
    if ruling.always:
        alike = (approvals.c.agent_run == request.agent_run) & (approvals.c.tool == request.tool)
        if ruling.approve and not names_someone(by):
            alike &= ~approvals.c.needs_name
        _close(db, row.id, alike, {**verdict, "edit": None})
    return request.call_id


def any_overdue(db: sa.Connection, id: str) -> bool:
    return item_rows.exist(db, _overdue(db, id))


def expire(db: sa.Connection, id: str) -> bool:
    """Reject the requests that are overdue. Returns False if there are none."""
    return _close(db, id, _overdue(db, id), {"verdict": ApprovalVerdict.EXPIRED, "edit": None})


def _overdue(db: sa.Connection, id: str) -> sa.ColumnElement[bool]:
    return (approvals.c.item == id) & _OPEN & (approvals.c.expires_at <= hosts.now(db))


def mark_taken(db: sa.Connection, id: str, call_id: str) -> None:
    _change(db, id, call_id, taken=True)


def reopen(db: sa.Connection, id: str, call_id: str) -> str | None:
    """Undo a verdict, and return its decision's request id. The edit is kept for a person to correct."""
    [request] = of_item(db, id, approvals.c.call_id == call_id)
    cleared = dict.fromkeys(("verdict", "message", "decided_by"))
    _change(db, id, call_id, **cleared, always=False)
    _announce(db, id, request)
    return request.request_id


def _change(db: sa.Connection, id: str, call_id: str, /, **fields: object) -> None:
    db.execute(approvals.update().filter_by(item=id, call_id=call_id), fields)
