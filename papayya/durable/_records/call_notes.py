"""A typed view of `TaskEntry.call`, the JSON data by which a later attempt recognises a step."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, Self, dataclass_transform

Awaited = Literal["declared", "hidden"]
"""`declared` for an async function, and `hidden` for another function that returned an awaitable."""


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Notes:
    """Base class for a typed view of a stored dict whose keys are all optional.

    A subclass declares each key as a field with an immutable default, and type checkers treat it as a
    frozen dataclass. Unlike a dataclass, an instance holds only the keys that it was given, so
    `vars(notes)` is the dict to store, and keys from other versions of papayya survive.
    """

    def __init__(self, **given: Any) -> None:
        self.__dict__ = given

    @classmethod
    def view(cls, stored: dict[str, Any] | None) -> Self:
        """Read a stored dict without copying it. A missing key reads as its field's default."""
        notes = object.__new__(cls)
        if stored:
            notes.__dict__ = stored
        return notes

    def __or__(self, other: Self) -> Self:
        return self.view(vars(self) | vars(other))


class CallNotes(Notes):
    """What an entry records about the call that made it. The field names are the stored keys."""

    id: str | None = None
    """Identifies the execution. An entry that is saved with the same id replaces the earlier one."""
    key: str | None = None
    """The digest by which a call finds this entry. See `CallKeys`."""
    scope: str = ""
    """The key of the enclosing step, or `""` for a call from the body itself."""
    label: str = ""
    """The step's label, without its number or the enclosing step's prefix."""
    arguments: Any = None
    """A preview of the arguments, to show when a later call differs."""

    key_format: int | None = None
    """The version of the scheme that made `key`. Entries of papayya 0.1.0 have none."""
    shape: str | None = None
    """A digest of the call that leaves out the attributes of the user's objects."""
    state: Sequence[dict[str, str]] = ()
    """For each of the user's objects among the arguments, a digest of each attribute."""
    incidental: Sequence[str] = ()
    """The attributes, as `Class.attribute`, that this call showed not to identify it."""

    concurrent: bool = False
    """The call ran in another task or thread than its scope's, or overlapped another step there."""
    made_at: float = 0.0
    """Seconds from the start of the attempt to the call. Only concurrent and unrepeatable calls have it."""
    called_at: str | None = None
    """When a concurrent call was made. It cannot depend on a step that ended after that."""
    awaited: Awaited | None = None
    """Set if the step's function returned an awaitable."""
    unrepeatable: bool = False
    """The step must not run again while its outcome is unknown."""

    started: bool = False
    """The step has begun and has no result yet."""
    retried: int = 0
    """For a step that has only started, how many retries it had used by then."""
    error: dict[str, Any] | None = None
    """The exception that the step failed with, as `failures.encode_exception` wrote it."""
    passed: bool = False
    """The body went on after the failure, so a resume raises it again and does not rerun the step."""
    objected: bool = False
    """The result was rejected, by the streak fence or by the code that used it, so a resume reruns it."""
    fenced: bool = False
    """The step was part of a streak that paused the item. It counts towards no later streak."""
    superseded: bool = False
    """Its outcome no longer counts. The item completed without running it again, or asked another model."""
    disputed: bool = False
    """The item has already parked over a mismatch with this entry. A resume overrules the mismatch."""

    usage: Sequence[dict[str, Any]] | None = None
    """What each model call that has no price used, kept so that it can be priced later."""
    uncertain: int = 0
    """How many requests broke off, and may have been billed for more than is known."""
    unpriced: str | None = None
    """The model that has no price."""
    conceded: bool = False
    """The step's unknown cost does not pause the item. It has done so once, or is due to a passing fault."""

    requests: Sequence[Any] = ()
    """What each model request said, and what was answered. See `Transcript`."""
    bad_reply: str | None = None
    """What was wrong with a model's reply. It is the root cause if the step or its caller then fails."""
    as_tool: bool = False
    """The step ran while another framework's model was waiting for its tools."""
    captured: bool = False
    """The step is a request that was made between steps. Its result is the provider's response."""
    raw_reply: Sequence[Any] | None = None
    """The bytes of a reply, where a resume needs them. See `RawReply`."""
    replaces: str | Sequence[str] | None = None
    """The label, or the labels, of the receipts whose costs this entry includes."""

    # A receipt records one model request of a step that has not ended. It is marked as `started`.
    receipt_of: str | None = None
    """The step's key."""
    receipt_step: str | None = None
    """The step's numbered label."""
    charge: dict[str, Any] | None = None
    """What the request cost. See `Charge`."""
    fingerprint: str | None = None
    """A digest of the request's address and body."""
    try_number: int = 0
    """Which of the step's tries made the request, counting from 0."""

    joins: Sequence[str] = ()
    """The ids of the nested agents that the step was called in. See `NestedAgent`."""
    children: Mapping[str, int] | None = None
    """For the end of a call of `map`, what its run has cost, in nanodollars, by the run's id."""
    outgrown: Mapping[str, int | None] | None = None
    """For each nested agent whose budget has paused the item, the item's own budget then, in nanodollars."""

    group: str | None = None
    """The `Agent` run that the step is part of. See `AgentRunPart`."""
    variant: str | None = None
    """A replay reuses the entry only for a call of the same variant."""
    part: dict[str, Any] | None = None
    """The notes of the agent's turn loop, which only that loop reads."""

    @property
    def replaced_labels(self) -> Sequence[str]:
        return [self.replaces] if isinstance(self.replaces, str) else self.replaces or ()


class _Entry(Protocol):
    call: dict[str, Any] | None


def call_notes(entry: _Entry) -> CallNotes:
    """The notes of a `TaskEntry`. If a custom store dropped them, every field has its default."""
    return CallNotes.view(entry.call)
