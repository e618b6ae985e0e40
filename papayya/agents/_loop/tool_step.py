"""One tool call of a model's reply: its approval, its guardrails and its step."""

import dataclasses
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from papayya._ledger.rows.approval_rows import APPROVED, EXPIRED, Approval
from papayya._serialization import digests, values
from papayya.agents import _user_code
from papayya.agents._json_data import as_data, as_text, storable, with_markers
from papayya.agents._loop.approval_wait import Waiting
from papayya.agents._loop.conversation import Abandoned, Conversation
from papayya.agents._loop.guardrail_step import guard
from papayya.agents._loop.journal import key_for, notes_of
from papayya.agents.approvals import ApprovalRule, Interruption
from papayya.agents.guardrails import Phase
from papayya.agents.subagents import Transfer
from papayya.agents.tools.function_tool import FunctionTool, ToolUnreachable
from papayya.agents.tools.mcp_results import TextWithAttachments
from papayya.agents.tools.parameters import BadArguments
from papayya.durable import active_context
from papayya.durable._outcomes.inspectors import OK
from papayya.durable._records.entries import noted
from papayya.durable.decorators import mark_degraded
from papayya.durable.types import TaskEntry
from papayya.errors import GuardrailTripwireTriggered, MaxTurnsExceeded, RunaError, UserError
from papayya.models._wire.attachments import tool_message
from papayya.models._wire.stream_assembly import tool_call
from papayya.models.interface import ConversationItem

MAX_DELEGATE_DEPTH = 20

Converse = Callable[[Conversation], Awaitable[Any]]

_REJECTED = "A person rejected this call, so the tool did not run."
_BLOCKED = '{"input": "(blocked by a guardrail)"}'
_UNFINISHED = "error: the response that made this call was cut off or withdrawn, so the call was dropped."
_EXPIRED = "Nobody approved this call in time, so the tool did not run."


class Call:
    """Its `entry` is its final record: the tool's step, or else a note that gives the model's reading.

    That record's notes hold `call` (the id, the arguments that counted, and its order) and may hold:

    | Key | Meaning |
    |---|---|
    | `skipped` | The tool did not run |
    | `error` | What went wrong, where the step itself did not fail |
    | `decided` | It waited for a person, itself or in its delegate |
    | `blocked` | Its delegate's input guardrail tripped, so its arguments must leave the conversation |
    | `attachments` | The images and files that its result has markers for |
    | `to` | The agent that it handed off to |
    """

    def __init__(self, conversation: Conversation, given: dict[str, Any], turn: str, index: int) -> None:
        self._conversation, self._journal = conversation, conversation.journal
        self.id, self.name = given["id"], given["function"]["name"]
        self._arguments: str = given["function"]["arguments"]
        self.key = key_for(turn, index)
        self._order = [len(conversation.items) - conversation.start, index]
        self._variant = digests.digest([self.name, self._arguments])
        self._notes: dict[str, Any] = {}
        self._live: list[Any] = []
        self.entry = self._journal.find(self.key)
        self.is_news = False
        """Part of it was done in this drive."""

    @property
    def notes(self) -> dict[str, Any]:
        return notes_of(self.entry) if self.entry else {}

    @property
    def result(self) -> Any:
        """What the tool returned, or the text of its error."""
        assert self.entry is not None
        try:
            return self._journal.result(self.entry)
        except Exception as error:
            if not _is_result(error):
                raise
            return error_text(self.entry)

    def _returned(self) -> Any:
        """The very object, if the tool ran in this drive."""
        return self._live[-1] if self._live and self.entry and not noted(self.entry, "error") else self.result

    @property
    def as_made(self) -> dict[str, Any]:
        """The call as the conversation keeps it."""
        return tool_call(
            self.id, self.name, _BLOCKED if self.notes.get("blocked") else self.notes["call"]["arguments"]
        )

    @property
    def item(self) -> ConversationItem:
        return tool_message(self.id, as_text(self.result), self.notes.get("attachments", ()))

    async def make(self, converse: Converse) -> None:
        """Take the call from wherever it had got to. Raises `Waiting` if a person must decide."""
        conversation = self._conversation
        tool = (await conversation.toolbox()).get(self.name)
        tool = tool if isinstance(tool, FunctionTool) else None
        self.entry = self.entry or await self._journal.recall(self.key, self._variant)
        if self.entry is None and await self._clear(tool):
            assert tool is not None
            await conversation.fire_once(self.key, "on_tool_start", conversation.agent, tool)
            await self._guard(tool, Phase.TOOL_INPUT, lambda: as_data(tool._validate(self._arguments)))
            conversation.check()
            await (self._delegate(tool, converse) if tool.delegate else self._execute(tool))
        if tool is not None and not self.notes.get("skipped"):
            await self._guard(tool, Phase.TOOL_OUTPUT, self._returned)
            if self.is_news:
                await conversation.fire("on_tool_end", conversation.agent, tool, self._returned())

    async def drop(self) -> None:
        """Give the call an error as its result, because the reply that made it is unfinished."""
        decisions = self._conversation.shared.decisions
        if request := (await decisions.asked()).get(self.id):
            if request.verdict is None:  # Only a decision closes a request.
                raise Waiting([(request, self._interruption)])
            await decisions.take(self.id)
        await self._skip(_UNFINISHED, "tool")

    async def hand_off(self, transfer: Transfer, *, is_first: bool) -> None:
        conversation = self._conversation
        if not is_first:
            return await self._skip("error: an earlier call has already handed off.", "handoff")
        await self._settle(
            "handoff", "handoff", f"Transferred to {transfer.target.name}.", to=transfer.target.name
        )
        return await conversation.fire(
            "on_handoff", conversation.agent, transfer.target, agent=transfer.target
        )

    async def _clear(self, tool: FunctionTool | None) -> bool:
        """Whether it may run. If not, it has its record."""
        decisions, key = self._conversation.shared.decisions, key_for(self.key, "decision")
        decision = self._journal.result(entry) if (entry := self._journal.find(key)) else None
        if decision is None and (request := (await decisions.asked()).get(self.id)):
            await self._accept(request, tool)
            decision = await self._record(key, request, asked=True)
        if decision is None and await self._fits(tool):
            assert tool is not None
            if standing := await decisions.standing(self.name):
                decision = await self._record(key, standing, asked=False)
            elif await self._needs_approval(tool):
                raise Waiting(
                    [(decisions.request(self._interruption, tool, time.time()), self._interruption)]
                )
        if decision is None:
            return self.entry is None
        self._notes.update(decided=decision["asked"], verdict=decision["verdict"], by=decision["by"])
        if decision["verdict"] != APPROVED:
            default = _EXPIRED if decision["verdict"] == EXPIRED else _REJECTED
            await self._settle(decision["verdict"], "tool", decision["message"] or default, skipped=True)
            return False
        self._arguments = decision["edit"] or self._arguments
        return await self._fits(tool)

    @property
    def _interruption(self) -> Interruption:
        return Interruption(self.name, self._arguments, self.id, self._conversation.agent)

    async def _accept(self, request: Approval, tool: FunctionTool | None) -> None:
        decisions = self._conversation.shared.decisions
        if request.verdict == APPROVED:
            tool = self._existing(tool)
            try:
                if request.edit is not None:
                    tool._validate(request.edit)
            except BadArguments as error:
                await decisions.take(self.id, str(error))
                request = dataclasses.replace(request, verdict=None)
        if request.verdict is None:
            raise Waiting([(request, self._interruption)])
        self._conversation.check()
        await decisions.take(self.id)

    async def _record(self, key: str, request: Approval, *, asked: bool) -> dict[str, Any]:
        decision = {
            "verdict": request.verdict,
            "by": request.decided_by,
            "message": request.message,
            "edit": request.edit if asked else None,
            "asked": asked,
        }
        shown = {"tool": self.name, "call_id": self.id}
        await self._journal.note(key, self._conversation.place, "decision", _giving(decision), shown=shown)
        return decision

    def _existing(self, tool: FunctionTool | None) -> FunctionTool:
        if tool is None:
            self._fail_run(
                UserError(
                    f"Agent {self._conversation.agent.name} no longer has the tool {self.name}, which call "
                    f"{self.id!r} is for. Put the tool back and start the item again with its id, "
                    "or replay it."
                )
            )
        return tool

    def _fail_run(self, error: RunaError) -> NoReturn:
        """From any depth, and so not as a delegate's error for its caller to read."""
        root = self._conversation.lineage[-1]
        root.failure = root.failure or error
        raise Abandoned

    async def _fits(self, tool: FunctionTool | None) -> bool:
        try:
            self._existing(tool)._validate(self._arguments)
        except BadArguments as error:
            await self._skip(f"error: {error}", "tool")
        return self.entry is None

    async def _needs_approval(self, tool: FunctionTool) -> bool:
        rule, key, shared = tool.needs_approval, key_for(self.key, "rule"), self._conversation.shared
        if not isinstance(rule, ApprovalRule):
            return rule

        async def applies() -> bool:
            with _user_code.named_errors():
                return await rule.applies(tool._validate(self._arguments), shared.context, self.id)

        shown = {"tool": self.name, "call_id": self.id}
        entry = self._journal.find(key) or await self._journal.note(
            key, self._conversation.place, "needs_approval", applies, shown=shown
        )
        return bool(self._journal.result(entry))

    async def _guard(self, tool: FunctionTool, phase: Phase, value: Callable[[], Any]) -> None:
        place = (*self._conversation.place, (self.key, "delegate" if tool.delegate else "tool", self.name))
        self.is_news |= await guard(self._conversation, tool.guardrails, phase, value, self.key, place)

    async def _execute(self, tool: FunctionTool) -> None:
        conversation, notes, attempts = self._conversation, self._final_notes(), _user_code.Attempts()

        async def attempt() -> Any:
            async with _user_code.alone((self._journal.attempt.id, self.key)):
                result = await tool.on_invoke_tool(
                    conversation.shared.context, attempts, self._arguments, self.id
                )
            if isinstance(result, TextWithAttachments):
                notes["attachments"], result = result.attachments, str(result)
            frame, self._live = active_context.current(), [result]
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
            (*conversation.place, (self.key, "tool", self.name)),
            conversation.label(self.name),
            attempt,
            shown={"arguments": json.loads(self._arguments)},
            notes=notes,
            variant=self._variant,
            absorbs=_is_result,
            kind="tool",
            retries=tool.retries,
            timeout=tool.timeout,
            repeatable=tool.repeatable,
            allow_empty=tool.allow_empty or tool._returns is type(None),
        )
        self.is_news = True

    async def _delegate(self, tool: FunctionTool, converse: Converse) -> None:
        caller = self._conversation
        if len(caller.lineage) > MAX_DELEGATE_DEPTH:
            self._fail_run(
                MaxTurnsExceeded(
                    f"Delegates are nested {MAX_DELEGATE_DEPTH} deep, which counts as max turns. "
                    "Have their instructions say when to answer."
                )
            )
        asked = [{"role": "user", "content": tool._validate(self._arguments)["input"]}]
        within = (*caller.place, (self.key, "delegate", self.name))
        inner = Conversation(caller.shared, tool.delegate, asked, self.key, caller=caller, within=within)
        try:
            result, problem = storable(await converse(inner)), None
        except RunaError as error:
            result, problem = f"error: {error.message}", error.message
            self._notes["blocked"] = (
                isinstance(error, GuardrailTripwireTriggered) and error.phase == Phase.INPUT
            )
        self._notes["decided"] = self._notes.get("decided") or inner.was_decided
        await self._settle("delegate", "delegate", result, error=problem)

    async def _skip(self, text: str, span: str) -> None:
        await self._settle("skipped", span, text, skipped=True, error=text.removeprefix("error: "))

    async def _settle(self, what: str, span: str, result: Any, **notes: Any) -> None:
        async def give() -> Any:
            if notes.get("error") and not notes.get("skipped"):
                mark_degraded(f"{self.name}: {notes['error']}")
            return result

        self.entry = await self._journal.note(
            self.key,
            (*self._conversation.place, (self.key, span, self.name)),
            what,
            give,
            shown={"tool": self.name, "call_id": self.id},
            notes=self._final_notes(**notes),
        )
        self.is_news = True

    def _final_notes(self, **more: Any) -> dict[str, Any]:
        notes = {name: value for name, value in {**self._notes, **more}.items() if value}
        return {"call": {"id": self.id, "arguments": self._arguments, "order": self._order}, **notes}


def error_text(entry: TaskEntry) -> str:
    """What the model reads of a tool that raised."""
    record = noted(entry, "error")
    return f"error: {values.decode(record['message']) or entry.outcome_reason}"


def _is_result(error: Exception) -> bool:
    return not isinstance(error, (ToolUnreachable, *_user_code.PASS_THROUGH))


def _giving(value: Any) -> Callable[[], Awaitable[Any]]:
    async def give() -> Any:
        return value

    return give
