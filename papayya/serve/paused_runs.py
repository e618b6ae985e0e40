"""Rebuilds a paused run from the ledger. Of a client's `state`, only the ids are believed."""

from dataclasses import dataclass

import sqlalchemy as sa

from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import hosts, leases
from papayya._ledger.rows import approval_rows, item_rows
from papayya._ledger.rows.approval_rows import APPROVED, Approval
from papayya._ledger.rows.item_rows import ItemRow
from papayya._serialization import values
from papayya._util.threads import result_of
from papayya.agents import Agent, GuardrailResults, Interruption, RunContext, RunState, Transcript
from papayya.agents._loop.step_notes import usage_in
from papayya.agents._loop.trace_builder import trace_id
from papayya.agents._run.record_groups import ROOT_GROUP
from papayya.agents._run.run_input import RunInput, checked_message, read_item_input
from papayya.agents._run_context.context_types import ContextType
from papayya.durable._records import ledger_rows
from papayya.durable._records.entries import noted
from papayya.errors import InputError, PapayyaAPIError, UserError
from papayya.models.interface import Usage
from papayya.serve.schemas import RunRequest
from papayya.tracing.spans import Trace


class Conflict(PapayyaAPIError):
    """With the run that the caller should look at."""

    def __init__(self, run_id: str, message: str) -> None:
        super().__init__(409, message)
        self.run_id = run_id


@dataclass(frozen=True)
class _Stored:
    row: ItemRow
    input: str | None
    asked: list[Approval]
    usage: Usage


async def state_for(request: RunRequest, agent: Agent, ledger: Ledger) -> RunState:
    """With the request's decisions made on it."""
    id, named = request.run_id or "", None
    if request.state is not None:
        try:
            given = RunState.from_json(agent, request.state)
        except UserError as error:
            raise PapayyaAPIError(422, error.message) from None
        id, named = given.run_id, {each.call_id for each in given.pending}
    if (stored := await result_of(ledger.write(_read, id, agent.name))) is None:
        raise PapayyaAPIError(404 if named is None else 422, f"Agent {agent.name} has no run {id!r}.")
    start = _start_of(stored, request, agent)
    pending = _pending(stored, request, named)
    state = RunState(
        run_id=id,
        agent=agent,
        pending=[Interruption(each.tool, each.arguments, each.call_id, agent) for each in pending],
        transcript=Transcript(
            [*start.history, {"role": "user", "content": start.message}], len(start.history)
        ),
        ready_results=[],
        run_context=RunContext(start.context, start.user_id, stored.usage),
        trace=Trace(trace_id(id, ROOT_GROUP), type(agent).__name__, 0),
        guardrail_results=GuardrailResults(),
        _starter=agent.name,
        _known=0,
        _session_id=start.session_id,
        _session_is_configured=True,
    )
    calls = {each.call_id: each for each in state.pending}
    for decision in request.decisions:
        call = calls[decision.call_id]
        if decision.approve:
            state.approve(call, always=decision.always)
        else:
            state.reject(call, always=decision.always, rejection_message=decision.rejection_message)
    return state


def check_retry(db: sa.Connection, id: str, request: RunRequest) -> bool:
    """Refuse a repeated `Idempotency-Key` whose run this request may not go on with.

    Returns whether that run has completed, so that the request only reads its answer again.
    """
    if (row := item_rows.get(db, id)) is None:
        return False
    given = values.loads(item_rows.values_of(db, id).input)
    sent = checked_message(request.message), request.session_id, request.user_id or None
    if tuple(given.get(name) for name in ("message", "session_id", "user_id")) != sent:
        raise Conflict(id, "This Idempotency-Key was used for another request. Send a new one.")
    if row.replayed_by is not None:
        raise Conflict(row.replayed_by, "This request's run was replayed as run_id. GET that for its result.")
    if row.status == "cancelled":
        raise Conflict(
            id, "This request's run was cancelled. To do its work again, send a new Idempotency-Key."
        )
    if row.host_id is not None and hosts.is_alive(db, row.host_id):
        raise Conflict(id, "This request is still being run. Send it again later, or GET its run_id.")
    return row.status == "completed"


def _read(db: sa.Connection, id: str, agent: str) -> _Stored | None:
    row = item_rows.lock_if_exists(db, id)
    if row is None or row.agent != agent:
        return None
    usage = Usage()
    for entry in ledger_rows.load_entries(db, id):
        if noted(entry, "group") == ROOT_GROUP:
            usage.add(usage_in(entry))
    return _Stored(
        leases.evict(db, row), item_rows.values_of(db, id).input, approval_rows.of_item(db, id), usage
    )


def _start_of(stored: _Stored, request: RunRequest, agent: Agent) -> RunInput:
    row, input = stored.row, values.loads(stored.input)
    if row.submitted or row.run_id != row.id or not (isinstance(input, dict) and "message" in input):
        raise PapayyaAPIError(409, f"Run {row.id!r} was not started here. Answer it with `papayya approve`.")
    try:
        start = read_item_input(input, ContextType(agent, has_begun=True))
    except InputError as error:
        raise PapayyaAPIError(422, str(error)) from None
    for name in ("session_id", "user_id"):
        if getattr(request, name) not in (None, getattr(start, name)):
            raise PapayyaAPIError(422, f"Run {row.id!r} started with another {name}. Give the same, or none.")
    return start


def _pending(stored: _Stored, request: RunRequest, named: set[str] | None) -> list[Approval]:
    """A state that was already resumed gets as far as its run, which ends with that error."""
    row, asked = stored.row, {each.call_id: each for each in stored.asked}
    decided = {each.call_id: each.approve for each in request.decisions}
    if unknown := sorted((named or set()) - asked.keys()) or sorted(decided.keys() - (named or asked.keys())):
        raise PapayyaAPIError(422, f"Run {row.id!r} does not wait on a call {unknown[0]!r}.")
    pending = [each for each in stored.asked if (not each.taken if named is None else each.call_id in named)]
    can_go_on = row.status == "paused" and (row.detached or row.approvals is not None or pending)
    if named is None and not (can_go_on and decided.keys() <= {each.call_id for each in pending}):
        raise already_resumed(row.id, row.reason or row.status)
    for each in pending:
        if (
            each.verdict
            and not each.taken
            and decided.get(each.call_id) not in (None, each.verdict == APPROVED)
        ):
            raise PapayyaAPIError(
                409, f"Call {each.call_id!r} was already {each.verdict}. The first decision stands."
            )
    return pending


def already_resumed(id: str, standing: str) -> PapayyaAPIError:
    return Conflict(id, f"Run {id!r} cannot be resumed ({standing}). GET it to see how it stands.")
