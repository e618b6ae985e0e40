"""Records what each model request said and what was answered, for people to read.

A conversation sends all its earlier messages again in each request. A record holds only the messages that
no earlier request of the item had, so that the records grow linearly with the turns.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

from papayya._redaction import credentials
from papayya._redaction.active_policy import current_policy
from papayya._redaction.policy import Policy
from papayya._serialization.previews import WITHHELD
from papayya._util.display_text import SURROGATE, counted, cut_bytes
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import TaskEntry
from papayya.models._protocols.readings import Message, Reply

HISTORY_CHARACTERS = 4000
"""How much is kept of the turns that came before the item, such as a session's."""
_SHORT_PROMPT_CHARACTERS = 1000


class RequestMessage(TypedDict):
    """One message of a request to a model, as text."""

    role: str
    """`system`, `user`, `assistant` or `tool`. A `note` stands for messages that are not shown here."""
    text: str


class ModelRequestRecord(TypedDict):
    """One request that a step sent to a model, under the redaction policy of the code that sent it."""

    model: str | None
    messages: list[RequestMessage]
    reply: str | None
    """The reply's text and tool calls, or `None` if there was no reply."""
    error: str | None
    """Why the request failed."""


class StoredRequest(TypedDict):
    model: str | None
    messages: list[list[str]]
    """Each message's role and text."""
    reply: NotRequired[str]
    error: NotRequired[str]
    system: str
    """A digest of the system prompt."""
    asked: str
    """A digest of the other messages."""
    answered: NotRequired[str]
    """A digest of those messages and the reply."""
    body: NotRequired[str]
    """The start of the request's fingerprint."""
    paid: NotRequired[str]
    """A digest of the reply's id and size."""
    calls_tools: NotRequired[bool]
    unanswered: NotRequired[bool]
    """It failed, or its reply was empty."""


class Conversation:
    """The messages of one request, with a digest of each of their prefixes."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.prompts = list(itertools.takewhile(lambda message: message.role == "system", messages))
        self.turns = messages[len(self.prompts) :]
        self.system = _extended("", Message("system", "\n\n".join(each.text for each in self.prompts)))
        self.prefixes = list(itertools.accumulate(self.turns, _extended, initial=""))
        """The digest of the first `n` turns is at position `n`."""


class Transcript:
    """Knows which messages an item has recorded, and in which step. Any thread may use it."""

    def __init__(self, recorded: Iterable[TaskEntry] = ()) -> None:
        self._steps: dict[str, str] = {}
        for entry in recorded:
            notes = call_notes(entry)
            for request in notes.requests:
                self._index(request, notes.receipt_step or entry.label)

    def record(
        self, step: str, model: str | None, sent: Conversation, reply: Reply | None, error: str | None
    ) -> StoredRequest:
        """Make the record of a request that this step has sent."""
        policy = current_policy()
        messages = (
            [[m.role, _shown(m, policy)] for m in self._new_messages(sent)] if policy.capture_inputs else []
        )
        record = StoredRequest(
            model=model and credentials.shorten(model),
            messages=messages if policy.capture_inputs else [["note", WITHHELD]],
            system=sent.system,
            asked=sent.prefixes[-1],
        )
        if reply is not None:
            said = reply.message
            record["reply"], record["answered"] = _shown(said, policy), _extended(record["asked"], said)
            if reply.calls:
                record["calls_tools"] = True
        if error is not None:
            record["error"] = credentials.shorten(policy.clean_text(error), 1000)
        if error is not None or reply is None or not reply.message.text.strip():
            record["unanswered"] = True
        self._index(record, step)
        return record

    def note_paid(self, record: StoredRequest, reply: Reply | None) -> None:
        """Note that this reply was priced at the transport, so that no step that returns it pays again."""
        if reply is not None and reply.id:
            record["paid"] = _identity(reply)
            self._steps[record["paid"]] = ""

    def has_reply(self, reply: Reply) -> bool:
        return reply.id is not None and _identity(reply) in self._steps

    def _new_messages(self, sent: Conversation) -> list[Message]:
        # The last message is always shown, even if the same request has been sent before.
        known = next((n for n in reversed(range(1, len(sent.turns))) if sent.prefixes[n] in self._steps), 0)
        prompts, notes, new = sent.prompts, [], list(sent.turns[known:])
        if (step := self._steps.get(sent.system)) and prompts:
            if known:
                prompts = [] if step == self._steps[sent.prefixes[known]] else [_prompt_of(step)]
            elif sum(len(each.text) for each in prompts) > _SHORT_PROMPT_CHARACTERS:
                prompts = [_prompt_of(step)]
        if known:
            notes.append(
                f"{counted(known, 'earlier message')}, as in step {self._steps[sent.prefixes[known]]}"
            )
        history = max((n + 1 for n, message in enumerate(new) if message.role == "assistant"), default=0)
        sizes = itertools.accumulate(len(message.text) + 100 for message in reversed(new[:history]))
        if dropped := history - sum(size <= HISTORY_CHARACTERS for size in sizes):
            notes.append(f"{counted(dropped, 'earlier message')}, not stored")
        return [*prompts, *(Message("note", note) for note in notes), *new[dropped:]]

    def _index(self, record: Any, step: str) -> None:
        for name in ("system", "asked", "answered", "paid"):
            if digest := record.get(name):
                self._steps[digest] = step


def requests_of(entry: TaskEntry) -> list[ModelRequestRecord]:
    """The requests that a step sent, oldest first."""
    return [
        ModelRequestRecord(
            model=stored["model"],
            messages=[RequestMessage(role=role, text=text) for role, text in stored["messages"]],
            reply=stored.get("reply"),
            error=stored.get("error"),
        )
        for stored in call_notes(entry).requests
    ]


def conversation_of(requests: Sequence[ModelRequestRecord]) -> list[RequestMessage]:
    """A step's requests as one list of messages. A request that was simply sent again is shown once."""
    shown: list[RequestMessage] = []
    previous = None
    for request in requests:
        if previous is not None and request["model"] != previous["model"]:
            shown.append(RequestMessage(role="note", text=f"asked {request['model']}"))
        is_repeat = previous is not None and previous["messages"][-1:] == request["messages"][-1:]
        is_repeat &= all(each in shown for each in request["messages"] if each["role"] == "system")
        shown += [] if is_repeat else request["messages"]
        if request["reply"] or (request["reply"] is not None and not request["error"]):
            shown.append(RequestMessage(role="assistant", text=request["reply"] or "(empty)"))
        if request["error"]:
            shown.append(RequestMessage(role="error", text=request["error"]))
        previous = request
    return shown


def _identity(reply: Reply) -> str:
    return _extended("", Message("reply", f"{reply.id} {reply.total_tokens}"))


def _prompt_of(step: str) -> Message:
    return Message("note", f"the system prompt of step {step}")


def _extended(prefix: str, message: Message) -> str:
    said = f"{prefix}\0{message.role}\0{message.text.strip()}".encode(errors="replace")
    return hashlib.blake2b(said, digest_size=8).hexdigest()


def _shown(message: Message, policy: Policy) -> str:
    """The message's text, as the policy allows it to be shown."""
    if message.role == "note":
        return message.text
    is_output = message.role in ("assistant", "tool")
    if is_output and not policy.capture_outputs:
        return WITHHELD
    limit = policy.max_output_bytes if is_output else policy.max_input_bytes
    text = SURROGATE.sub("\ufffd", credentials.without_secrets(policy.clean_text(message.text)))
    return cut_bytes(text, policy.max_tool_result_bytes if message.role == "tool" else limit)
