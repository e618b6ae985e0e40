"""Finds what people have decided about tool calls, and parks the item until they do."""

import json
from collections.abc import Sequence
from typing import NoReturn

from papayya._fences import APPROVAL, FenceViolation
from papayya._ledger.rows import approval_rows
from papayya._ledger.rows.approval_rows import Approval
from papayya._serialization import previews, values
from papayya._util.threads import result_of
from papayya.agents._loop.journal import Journal
from papayya.agents.approvals import ApprovalPending, Interruption
from papayya.agents.tools.function_tool import FunctionTool
from papayya.durable import active_context
from papayya.durable._attempt.backend import Ending
from papayya.durable._steps.waiter import Waiter
from papayya.errors import UserError

Wait = tuple[Approval, Interruption]


class Waiting(BaseException):
    """Carries the calls that wait for a person up to the top of the run."""

    def __init__(self, waits: Sequence[Wait]) -> None:
        self.waits = waits


class Decisions:
    """As they stood when this drive first looked. A later one has the item driven again."""

    def __init__(self, journal: Journal, blocked: int | None, is_unattended: bool) -> None:
        """`blocked` is the thread that waits in `run_sync`."""
        self._attempt, self._group, self._blocked = journal.attempt, journal.group, blocked
        self._is_unattended = is_unattended
        self._asked: dict[str, Approval] | None = None

    async def asked(self) -> dict[str, Approval]:
        """This run's requests, by call id."""
        if self._asked is None:
            found = await result_of(self._attempt.backend.approvals())
            if self._asked is None:
                self._asked = {each.call_id: each for each in found if each.agent_run == self._group}
        return self._asked

    async def standing(self, tool: str) -> Approval | None:
        """The decision that was made for all of a tool's calls."""
        return next(
            (each for each in (await self.asked()).values() if each.always and each.tool == tool), None
        )

    async def take(self, call_id: str, problem: str | None = None) -> None:
        """Act on a decision or, given the `problem` with its edit, open the request again."""
        await result_of(self._attempt.backend.apply_decision(call_id, problem))

    def request(self, call: Interruption, tool: FunctionTool, now: float) -> Approval:
        if not (self._attempt.backend.accepts_decisions or self._is_unattended):
            raise UserError(
                f"Tool {tool.name} needs approval, and nobody can answer an item on a checkpoint store. "
                "Leave out store= to run it on Temporal, or in a test use papayya.testing.offline()."
            )
        return Approval(
            call_id=call.call_id,
            agent_run=self._group,
            agent=call.agent.name,
            tool=call.name,
            arguments=call.arguments,
            preview=json.dumps(previews.preview(values.encode_lossy(json.loads(call.arguments)), "input")),
            parameters=json.dumps(tool.params_json_schema),
            expires_at=tool.approval_timeout and now + tool.approval_timeout,
        )

    async def park(self, waits: Sequence[Wait]) -> NoReturn:
        attempt, requests = self._attempt, [request for request, _ in waits]
        reason = approval_rows.waiting_reason(requests)

        def pending() -> ApprovalPending:
            return ApprovalPending(reason, attempt.id, [interruption for _, interruption in waits])

        if self._is_unattended:
            raise pending()
        with attempt.lock:  # A step on the blocked thread's loop cannot finish, so it is not waited for.
            is_stuck = any(call.interrupt and call.thread == self._blocked for call in attempt.calls)
        parked = attempt.stop(
            Ending(
                status="paused",
                reason=reason,
                pause_reason=APPROVAL,
                violation=FenceViolation(APPROVAL, reason),
                approvals=requests,
                raises=pending,
            ),
            now=is_stuck,
        )
        await attempt.unwind(active_context.scope_in(attempt), Waiter(is_async=True))
        assert attempt.ending is not None
        # It is `released` if the last answer came while it was parking. Its caller still has to resume it.
        raise (
            pending() if parked and attempt.ending.status == "released" else attempt.ending.error(attempt.id)
        )
