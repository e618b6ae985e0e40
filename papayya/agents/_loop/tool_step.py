"""One tool call of a model's reply: its approval, its guardrails and its step."""

import dataclasses
import json
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from papayya._ledger.rows.approval_rows import Approval
from papayya._serialization import digests, values
from papayya._statuses import ApprovalVerdict
from papayya.agents import _user_code
from papayya.agents._json_data import as_data, as_text, storable, with_markers
from papayya.agents._loop.approval_wait import NeedsApproval
from papayya.agents._loop.conversation import Abandoned, Conversation
from papayya.agents._loop.guardrail_step import run_guardrails
from papayya.agents._loop.journal import key_for, returning
from papayya.agents._loop.step_notes import CallRecord, DecisionRecord, Place, StepNotes, notes_of
from papayya.agents.approvals import Interruption
from papayya.agents.definition import Transfer
from papayya.agents.guardrails import Phase
from papayya.agents.tools.approval_rules import ApprovalRule
from papayya.agents.tools.function_tool import FunctionTool, ToolUnreachable
from papayya.agents.tools.mcp_results import TextWithAttachments
from papayya.agents.tools.parameters import BadArguments
from papayya.durable import active_context
from papayya.durable._outcomes.inspectors import OK
from papayya.durable._records.call_notes import call_notes
from papayya.durable.decorators import mark_degraded
from papayya.durable.types import TaskEntry
from papayya.errors import GuardrailTripwireTriggered, MaxTurnsExceeded, RunaError, UserError
from papayya.models._wire.attachments import tool_message
from papayya.models._wire.stream_assembly import tool_call
from papayya.models.interface import ConversationItem
from papayya.tracing.spans import SpanType

MAX_DELEGATE_DEPTH = 20

Converse = Callable[[Conversation], Awaitable[Any]]
"""The turn loop's function that runs a delegate's conversation and returns its output."""

_BLOCKED = '{"input": "(blocked by a guardrail)"}'
_UNFINISHED = "the response that made this call was cut off or withdrawn, so the call was dropped."
_REJECTED = "A person rejected this call, so the tool did not run."
_EXPIRED = "Nobody approved this call in time, so the tool did not run."


class RequestedCall:
    """A tool call that the model asked for. It takes up wherever an earlier attempt left the call."""

    def __init__(self, conversation: Conversation, given: dict[str, Any], reply_id: str, index: int) -> None:
        self._conversation, self._journal = conversation, conversation.journal
        self._decisions, self._context = conversation.shared.decisions, conversation.shared.context
        self.id, self.name = given["id"], given["function"]["name"]
        self._arguments: str = given["function"]["arguments"]
        self.key = key_for(reply_id, index)
        self._order = [len(conversation.items) - conversation.start, index]
        self._variant = digests.digest([self.name, self._arguments])
        self._shown = {"tool": self.name, "call_id": self.id}
        """What the call's internal steps record as their arguments."""
        self._new_notes = StepNotes()
        self._live_result: list[Any] = []
        """Holds the object that the tool returned, if the tool ran in this attempt."""
        self.entry = self._journal.find(self.key)
        """The final record: the tool's step, or else an internal step that holds what the model reads."""
        self.is_new = False
        """Whether any part of the call was done in this attempt."""

    @property
    def notes(self) -> StepNotes:
        """The notes of the final record."""
        return notes_of(self.entry) if self.entry else StepNotes()

    @property
    def as_made(self) -> dict[str, Any]:
        """The call as the conversation keeps it, with the arguments that it ran with."""
        assert self.notes.call is not None
        return tool_call(self.id, self.name, _BLOCKED if self.notes.blocked else self.notes.call["arguments"])

    @property
    def result_message(self) -> ConversationItem:
        return tool_message(self.id, as_text(self._recorded_result()), self.notes.attachments)

    async def make(self, converse: Converse) -> None:
        """Give the call its final record, or raise `NeedsApproval` if a person must decide first."""
        conversation = self._conversation
        tool = (await conversation.toolbox()).get(self.name)
        tool = tool if isinstance(tool, FunctionTool) else None
        self.entry = self.entry or await self._journal.find_or_reuse(self.key, self._variant)
        if self.entry is None and await self._may_run(tool):
            assert tool is not None
            await conversation.call_hooks_once(self.key, "on_tool_start", conversation.agent, tool)
            await self._check(tool, Phase.TOOL_INPUT, lambda: as_data(tool._validate(self._arguments)))
            conversation.stop_if_failed()
            await (self._delegate(tool, converse) if tool.delegate else self._execute(tool))
        if tool is not None and not self.notes.skipped:
            await self._check(tool, Phase.TOOL_OUTPUT, self._result)
            if self.is_new:
                await conversation.call_hooks("on_tool_end", conversation.agent, tool, self._result())

    async def drop(self) -> None:
        """Give the call an error as its result, because the reply that made it is unfinished."""
        if request := (await self._decisions.requests()).get(self.id):
            if request.verdict is None:  # Only a decision closes a request.
                raise NeedsApproval([(request, self._interruption)])
            await self._decisions.apply(self.id)
        await self._skip("tool", _UNFINISHED)

    async def hand_off(self, transfer: Transfer, *, is_first: bool) -> None:
        """Record a handoff. Only the first of a reply's handoffs takes effect."""
        conversation, target = self._conversation, transfer.target
        if not is_first:
            return await self._skip("handoff", "an earlier call has already handed off.")
        await self._finish("handoff", "handoff", f"Transferred to {target.name}.", StepNotes(to=target.name))
        return await conversation.call_hooks("on_handoff", conversation.agent, target, agent=target)

    def _recorded_result(self) -> Any:
        """Return what the tool returned, as it was recorded, or else the text of its error."""
        assert self.entry is not None
        try:
            return self._journal.result(self.entry)
        except Exception as error:
            if not _is_for_the_model(error):
                raise
            return error_text(self.entry)

    def _result(self) -> Any:
        """Like `_recorded_result`, but return the tool's very object if the tool ran in this attempt."""
        has_object = self._live_result and self.entry and not call_notes(self.entry).error
        return self._live_result[-1] if has_object else self._recorded_result()

    async def _may_run(self, tool: FunctionTool | None) -> bool:
        """Return whether the call is valid and, if need be, approved. If not, give it its final record."""
        key = key_for(self.key, "decision")
        decision: DecisionRecord | None = self._journal.result(e) if (e := self._journal.find(key)) else None
        if decision is None and (request := (await self._decisions.requests()).get(self.id)):
            await self._apply_decision(request, tool)
            decision = await self._record_decision(key, request, asked=True)
        if decision is None and await self._arguments_fit(tool):
            assert tool is not None
            if for_all := await self._decisions.for_all_calls_of(self.name):
                decision = await self._record_decision(key, for_all, asked=False)
            elif await self._needs_approval(tool):
                call = self._interruption
                raise NeedsApproval([(self._decisions.new_request(call, tool), call)])
        if decision is None:
            return self.entry is None
        verdict = decision["verdict"]
        self._new_notes |= StepNotes(decided=decision["asked"], verdict=verdict, by=decision["by"])
        if verdict != ApprovalVerdict.APPROVED:
            default = _EXPIRED if verdict == ApprovalVerdict.EXPIRED else _REJECTED
            await self._finish(verdict, "tool", decision["message"] or default, StepNotes(skipped=True))
            return False
        self._arguments = decision["edit"] or self._arguments
        return await self._arguments_fit(tool)

    @property
    def _interruption(self) -> Interruption:
        return Interruption(self.name, self._arguments, self.id, self._conversation.agent)

    async def _apply_decision(self, request: Approval, tool: FunctionTool | None) -> None:
        """Mark the decision as acted on. Raise `NeedsApproval` if there is none, or its edit does not fit."""
        if request.verdict == ApprovalVerdict.APPROVED:
            tool = self._existing(tool)
            try:
                if request.edit is not None:
                    tool._validate(request.edit)
            except BadArguments as error:
                await self._decisions.apply(self.id, str(error))
                request = dataclasses.replace(request, verdict=None)
        if request.verdict is None:
            raise NeedsApproval([(request, self._interruption)])
        self._conversation.stop_if_failed()
        await self._decisions.apply(self.id)

    async def _record_decision(self, key: str, request: Approval, *, asked: bool) -> DecisionRecord:
        assert request.verdict is not None
        edit = request.edit if asked else None
        decision = DecisionRecord(
            verdict=request.verdict, by=request.decided_by, message=request.message, edit=edit, asked=asked
        )
        place = self._conversation.place
        await self._journal.internal_step(key, place, "decision", returning(decision), shown=self._shown)
        return decision

    def _existing(self, tool: FunctionTool | None) -> FunctionTool:
        """Return the tool, or fail the run if the code no longer has it."""
        if tool is None:
            agent = self._conversation.agent.name
            problem = f"Agent {agent} no longer has the tool {self.name}, which call {self.id!r} is for."
            fix = "Put the tool back and start the item again with its id, or replay it."
            self._fail_run(UserError(f"{problem} {fix}"))
        return tool

    def _fail_run(self, error: RunaError) -> NoReturn:
        """Fail the whole run. An error that is only raised in a delegate becomes its caller's tool result."""
        self._conversation.lineage[-1].fail(error)
        raise Abandoned

    async def _arguments_fit(self, tool: FunctionTool | None) -> bool:
        """Return whether the arguments are valid. If not, record the problem for the model to read."""
        try:
            self._existing(tool)._validate(self._arguments)
        except BadArguments as error:
            await self._skip("tool", str(error))
        return self.entry is None

    async def _needs_approval(self, tool: FunctionTool) -> bool:
        rule, key, conversation = tool.needs_approval, key_for(self.key, "rule"), self._conversation
        if not isinstance(rule, ApprovalRule):
            return rule

        async def applies() -> bool:
            with _user_code.wrap_errors():
                return await rule.applies(tool._validate(self._arguments), self._context, self.id)

        entry = self._journal.find(key) or await self._journal.internal_step(
            key, conversation.place, "needs_approval", applies, shown=self._shown
        )
        return bool(self._journal.result(entry))

    async def _check(self, tool: FunctionTool, phase: Phase, value: Callable[[], Any]) -> None:
        conversation, place = self._conversation, self._place("delegate" if tool.delegate else "tool")
        self.is_new |= await run_guardrails(conversation, tool.guardrails, phase, value, self.key, place)

    async def _execute(self, tool: FunctionTool) -> None:
        conversation, tries = self._conversation, _user_code.ToolTries()

        async def run_try() -> Any:
            async with _user_code.after_earlier_threads((self._journal.attempt.id, self.key)):
                result = await tool.on_invoke_tool(self._context, tries, self._arguments, self.id)
            if isinstance(result, TextWithAttachments):
                self._new_notes |= StepNotes(attachments=result.attachments)
                result = str(result)
            frame, self._live_result = active_context.current(), [result]
            # A tool with no return annotation may have nothing to give, so its `None` is not degraded.
            if result is None and tool._returns is None and frame and (step := frame.scope.call):
                step.verdict = step.verdict or OK
            stored, left_out = with_markers(result)
            if left_out:
                mark_degraded(
                    f"the model could not be shown the {left_out[0]} in the result of {self.name}; "
                    "return plain data, a dataclass or a Pydantic model in its place"
                )
            return stored

        self.entry = await self._journal.step(
            self.key,
            self._place("tool"),
            conversation.label(self.name),
            run_try,
            shown={"arguments": json.loads(self._arguments)},
            notes=self._final_notes,
            variant=self._variant,
            absorbs=_is_for_the_model,
            kind="tool",
            retries=tool.retries,
            timeout=tool.timeout,
            repeatable=tool.repeatable,
            allow_empty=tool.allow_empty or tool._returns is type(None),
        )
        self.is_new = True

    async def _delegate(self, tool: FunctionTool, converse: Converse) -> None:
        """Run the delegate's conversation. Its output, or the text of its error, is the call's result."""
        caller = self._conversation
        if len(caller.lineage) > MAX_DELEGATE_DEPTH:
            problem = f"Delegates are nested {MAX_DELEGATE_DEPTH} deep, which counts as max turns."
            self._fail_run(MaxTurnsExceeded(f"{problem} Have their instructions say when to answer."))
        asked = [{"role": "user", "content": tool._validate(self._arguments)["input"]}]
        within = self._place("delegate")
        inner = Conversation(caller.shared, tool.delegate, asked, self.key, caller=caller, within=within)
        try:
            result, notes = storable(await converse(inner)), StepNotes()
        except RunaError as error:
            blocked = isinstance(error, GuardrailTripwireTriggered) and error.phase == Phase.INPUT
            result, notes = f"error: {error.message}", StepNotes(error=error.message, blocked=blocked)
        notes |= StepNotes(decided=self._new_notes.decided or inner.was_decided)
        await self._finish("delegate", "delegate", result, notes)

    async def _skip(self, span: SpanType, problem: str) -> None:
        await self._finish("skipped", span, f"error: {problem}", StepNotes(skipped=True, error=problem))

    async def _finish(self, what: str, span: SpanType, result: Any, notes: StepNotes) -> None:
        """Write the final record of a call that has no tool step."""

        async def give() -> Any:
            if notes.error and not notes.skipped:
                mark_degraded(f"{self.name}: {notes.error}")
            return result

        self._new_notes |= notes
        self.entry = await self._journal.internal_step(
            self.key, self._place(span), what, give, shown=self._shown, notes=self._final_notes
        )
        self.is_new = True

    def _place(self, span: SpanType) -> Place:
        return (*self._conversation.place, (self.key, span, self.name))

    def _final_notes(self) -> StepNotes:
        """Return the notes to store, less those that are false or empty."""
        given = StepNotes.view({name: value for name, value in vars(self._new_notes).items() if value})
        return StepNotes(call=CallRecord(id=self.id, arguments=self._arguments, order=self._order)) | given


def error_text(entry: TaskEntry) -> str:
    """Return what the model reads as the result of a tool that raised."""
    record = call_notes(entry).error
    assert record is not None
    return f"error: {values.decode(record['message']) or entry.outcome_reason}"


def _is_for_the_model(error: Exception) -> bool:
    """Return whether a tool's exception becomes its result, rather than ending the run."""
    return not isinstance(error, (ToolUnreachable, *_user_code.ITEM_ERRORS))
