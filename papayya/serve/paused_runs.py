"""Rebuilds a paused run from the ledger, for a request that resumes it.

A caller could edit the `state` that it sends, so only the ids in that are used.
"""

from papayya._statuses import ApprovalVerdict, ItemStatus
from papayya.agents import Agent, GuardrailResults, Interruption, RunContext, RunState, Transcript
from papayya.agents._loop.trace_builder import trace_id
from papayya.agents._run.record_groups import ROOT_GROUP
from papayya.agents._run.run_input import RunInput, read_item_input
from papayya.agents._run_context.context_types import ContextType
from papayya.client.ledger_values import Approval
from papayya.client.served_runs import ResumableRun, ServedRuns
from papayya.errors import PapayyaAPIError, WrongState
from papayya.serve._http.refusals import RunRefusal
from papayya.serve.schemas import RunRequest
from papayya.tracing.spans import Trace


async def state_for(request: RunRequest, agent: Agent, runs: ServedRuns) -> RunState:
    """The state of the run that the request names, with the request's decisions applied to it."""
    id, named = request.run_id or "", None
    if request.state is not None:
        given = RunState.from_json(agent, request.state)
        id, named = given.run_id, {each.call_id for each in given.pending}
    if (stored := await runs.prepare_resume(id, agent.name)) is None:
        raise PapayyaAPIError(404 if named is None else 422, f"Agent {agent.name} has no run {id!r}.")
    start, pending = _input_of(stored, request, agent), _pending(stored, request, named)
    messages = [*start.history, {"role": "user", "content": start.message}]
    state = RunState(
        run_id=id,
        agent=agent,
        pending=[Interruption(each.tool, each.arguments, each.call_id, agent) for each in pending],
        transcript=Transcript(messages, len(start.history)),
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
            state.approve(call, always=decision.always, by=decision.by)
        else:
            state.reject(
                call, always=decision.always, rejection_message=decision.rejection_message, by=decision.by
            )
    return state


def already_resumed(id: str, why: str) -> RunRefusal:
    return RunRefusal(409, id, f"Run {id!r} cannot be resumed ({why}). GET it to see how it stands.")


def _input_of(stored: ResumableRun, request: RunRequest, agent: Agent) -> RunInput:
    """What the run was started with. The request may repeat its session and user, but not change them."""
    row, input = stored.row, stored.input
    if row.submitted or row.run_id != row.id or not (isinstance(input, dict) and "message" in input):
        way = 'or send the decisions with "background": true'
        raise WrongState(f"Run {row.id!r} was not started here. Answer it with `papayya approve`, {way}.")
    start = read_item_input(input, ContextType(agent, has_begun=True))
    for name in ("session_id", "user_id"):
        if getattr(request, name) not in (None, getattr(start, name)):
            raise PapayyaAPIError(422, f"Run {row.id!r} started with another {name}. Give the same, or none.")
    return start


def _pending(stored: ResumableRun, request: RunRequest, named: set[str] | None) -> list[Approval]:
    """The calls that the request may decide.

    `named` has the call ids in the request's `state`, and is `None` for a resume by `run_id`. A `state`
    that was already resumed is not refused here: its run ends with `DuplicateToolCallError`.
    """
    row, asked = stored.row, {each.call_id for each in stored.approvals}
    decided = {each.call_id: each.approve for each in request.decisions}
    if unknown := sorted((named or set()) - asked) or sorted(decided.keys() - (named or asked)):
        raise PapayyaAPIError(422, f"Run {row.id!r} does not wait on a call {unknown[0]!r}.")
    pending = [c for c in stored.approvals if (not c.taken if named is None else c.call_id in named)]
    can_go_on = row.status == ItemStatus.PAUSED and (row.detached or row.approvals is not None or pending)
    if named is None and not (can_go_on and decided.keys() <= {each.call_id for each in pending}):
        raise already_resumed(row.id, row.reason or row.status)
    for call in pending:
        agrees = decided.get(call.call_id) in (None, call.verdict == ApprovalVerdict.APPROVED)
        if call.verdict and not call.taken and not agrees:
            raise WrongState(f"Call {call.call_id!r} was already {call.verdict}. The first decision stands.")
    return pending
