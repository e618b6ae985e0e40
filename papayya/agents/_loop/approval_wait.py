"""Reads what people have decided about tool calls, and parks the item until they decide."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from papayya._fences import Fence, FenceViolation
from papayya._ledger.rows import approval_rows
from papayya._serialization import previews, values
from papayya._util.threads import result_of
from papayya.agents._loop.journal import Journal
from papayya.agents.approvals import ApprovalPending, Interruption
from papayya.agents.tools.function_tool import FunctionTool
from papayya.durable import active_context
from papayya.durable._attempt.backend import AttemptStatus, Ending
from papayya.durable._steps.waiter import Waiter
from papayya.errors import UserError

WaitingCall = tuple[approval_rows.Approval, Interruption]
"""A call that waits for a person, as the ledger keeps it and as the run's caller sees it."""


@dataclass(eq=False)
class NeedsApproval(BaseException):
    """Carries the calls that wait for a person up to the top of the run, through any delegates."""

    calls: Sequence[WaitingCall]


class Decisions:
    """A run's requests for approval, as they stood when this attempt first read them.

    A decision that arrives later starts another attempt.
    """

    def __init__(self, journal: Journal, blocked_thread: int | None, is_unattended: bool) -> None:
        """`blocked_thread` is the id of the thread that waits in `run_sync`, if one does."""
        self._attempt, self._group, self._blocked_thread = journal.attempt, journal.group, blocked_thread
        self._is_unattended = is_unattended
        self._requests: dict[str, approval_rows.Approval] | None = None

    async def requests(self) -> dict[str, approval_rows.Approval]:
        """Return this run's requests, by call id."""
        if self._requests is None:
            found = await result_of(self._attempt.backend.approvals())
            if self._requests is None:  # A concurrent call may have read them meanwhile.
                self._requests = {each.call_id: each for each in found if each.agent_run == self._group}
        return self._requests

    async def for_all_calls_of(self, tool: str) -> approval_rows.Approval | None:
        """Return the decision that was made on this tool with `always`, if there is one."""
        made = (each for each in (await self.requests()).values() if each.always and each.tool == tool)
        needs_name = self._attempt.limits.require_named_approver
        return next((each for each in made if approval_rows.covers(each, needs_name=needs_name)), None)

    async def apply(self, call_id: str, problem: str | None = None) -> None:
        """Mark a decision as acted on. Given a `problem` with its edited arguments, reopen the request."""
        await result_of(self._attempt.backend.apply_decision(call_id, problem))

    def new_request(self, call: Interruption, tool: FunctionTool) -> approval_rows.Approval:
        """Make the request that `park` stores. Raises `UserError` if nobody could answer it."""
        if not (self._attempt.backend.accepts_decisions or self._is_unattended):
            raise UserError(
                f"Tool {tool.name} needs approval, and nobody can answer an item on a checkpoint store. "
                "Leave out store= to run it on Temporal, or in a test use papayya.testing.offline()."
            )
        return approval_rows.Approval(
            call_id=call.call_id,
            agent_run=self._group,
            agent=call.agent.name,
            tool=call.name,
            arguments=call.arguments,
            preview=json.dumps(previews.preview(values.encode_lossy(json.loads(call.arguments)), "input")),
            parameters=json.dumps(tool.params_json_schema),
            expires_at=tool.approval_timeout and time.time() + tool.approval_timeout,
            needs_name=self._attempt.limits.require_named_approver,
        )

    async def park(self, calls: Sequence[WaitingCall]) -> NoReturn:
        """Park the item on these calls, and raise `ApprovalPending`. An unattended run only raises."""
        attempt, requests = self._attempt, [request for request, _ in calls]
        reason = approval_rows.waiting_reason(requests)

        def pending() -> ApprovalPending:
            return ApprovalPending(reason, attempt.id, [interruption for _, interruption in calls])

        if self._is_unattended:
            raise pending()
        paused = Ending.paused_by(FenceViolation(Fence.APPROVAL, reason))
        ending = replace(paused, pause_reason=Fence.APPROVAL, approvals=requests, raises=pending)
        # A step on the blocked thread's event loop cannot finish, so the item must not wait for it.
        parked = attempt.stop(ending, now=attempt.has_async_step_on(self._blocked_thread))
        await attempt.unwind(active_context.scope_in(attempt), Waiter(is_async=True))
        assert attempt.ending is not None
        # The item is released if the last decision came while it was parking. Its caller still resumes it.
        is_released = parked and attempt.ending.status == AttemptStatus.RELEASED
        raise pending() if is_released else attempt.ending.error(attempt.id)
