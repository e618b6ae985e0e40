"""What a caller may do with a particular run or session. Each route has already checked their role."""

from papayya._settings import Settings
from papayya.agents._run.run_input import checked_session
from papayya.client.served_runs import ServedRuns
from papayya.errors import NotFound, PapayyaAPIError, UserError
from papayya.serve._http.callers import Caller
from papayya.serve.people import Role
from papayya.serve.schemas import RunRequest


async def checked_request(caller: Caller, agent: str, request: RunRequest, *, has_hook: bool) -> RunRequest:
    """Refuse a request to start or resume a run, or return it with the caller as its user and approver."""
    if request.message is not None:
        return await _checked_start(caller, request, has_hook=has_hook)
    id = str(request.run_id if request.state is None else request.state.get("run_id"))
    if request.decisions:
        caller.require("approver", to="approve or reject a call")
        if not await is_own_or(caller, "operator", id):
            # An old state would restart a run that has stopped since. By its id, only open calls count.
            request = request.model_copy(update={"state": None, "run_id": id})
    else:
        await require_own_or(caller, "operator", agent, id, to="continue another user's run")
    named = [each.model_copy(update={"by": caller.name_for("by", each.by)}) for each in request.decisions]
    return request.model_copy(update={"decisions": named})


async def _checked_start(caller: Caller, request: RunRequest, *, has_hook: bool) -> RunRequest:
    caller.require("user", to="start a run")
    user_id = caller.name_for("user_id", request.user_id)
    if isinstance(request.context, dict):
        caller.name_for("the context's user_id", request.context.get("user_id"))
    if has_hook and (id := request.session_id) is not None:
        try:
            checked_session(id, user_id)
        except UserError as error:
            raise PapayyaAPIError(422, str(error)) from None
        if not await ServedRuns(Settings.load()).claim_session(id, user_id, is_vouched_for=caller.id is None):
            raise PapayyaAPIError(403, f"The session {id!r} is not this user's. Use another session_id.")
    return request.model_copy(update={"user_id": user_id})


async def is_own_or(caller: Caller, role: Role, run_id: str) -> bool:
    """Whether the caller has the role, or else is the user that the run was made for."""
    if role in caller.roles:
        return True
    return "user" in caller.roles and await ServedRuns(Settings.load()).user_of(run_id) == caller.id


async def require_own_or(caller: Caller, role: Role, agent: str, run_id: str, *, to: str) -> None:
    """Raise unless `is_own_or`. Someone who may not read the run does not learn whether it exists."""
    if not await is_own_or(caller, role, run_id):
        if "viewer" not in caller.roles:
            raise no_such_run(agent, run_id)
        caller.require(role, to=to)


def no_such_run(agent: str, run_id: str) -> NotFound:
    return NotFound(f"Agent {agent!r} has no run {run_id!r} here.")
