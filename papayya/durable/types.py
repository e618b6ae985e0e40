"""The records of an item and its steps, and the protocol for storing them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

__all__ = ["CheckpointStore", "DurableRunConfig", "DurableRunResult", "RunCheckpoint", "TaskEntry"]


@dataclass
class TaskEntry:
    """One execution of a step."""

    label: str
    """Numbered from the second call (`fetch#2`), and prefixed by any enclosing step (`report/fetch`)."""
    result: Any
    duration_ms: int
    completed_at: str
    item_id: str | None = None
    input_snapshot: Any = None
    output_snapshot: Any = None
    kind: str | None = None
    llm_prompt_tokens: int | None = None
    llm_completion_tokens: int | None = None
    llm_total_tokens: int | None = None
    llm_model: str | None = None
    llm_stop_reason: str | None = None
    llm_provider_shape: str | None = None
    partition_key: str | None = None
    metadata: dict[str, Any] | None = None
    outcome_status: str = "ok"
    outcome_reason: str | None = None
    agent_version: str | None = None
    attempt: int = 1
    """Rises only when a recorded result is deliberately run again."""
    retry_count: int = 0
    retry_reason: str | None = None
    reused_from: str | None = None
    cost_usd: float | None = None
    """Its judges' calls included. `None` if it called no model, or one that could not be priced."""
    check_errors: int = field(default=0, kw_only=True)
    """How many checks raised instead of giving a verdict."""
    call: dict[str, Any] | None = field(default=None, kw_only=True, repr=False)
    """Opaque JSON data by which a later drive matches this entry to its call. Stores must keep it."""

    @property
    def cost_priced(self) -> bool:
        """False for a step whose model answered, but whose cost is unknown."""
        return self.cost_usd is not None or not (self.llm_provider_shape or (self.call or {}).get("usage"))


@dataclass
class RunCheckpoint:
    """Everything stored about one item. `status` is `running` (parked included), `completed` or `failed`."""

    run_id: str
    agent: str
    tasks: list[TaskEntry]
    status: str
    created_at: str = ""
    updated_at: str = ""
    item_id: str | None = None
    input_snapshot: Any = None
    agent_version: str | None = None
    metadata: dict[str, Any] | None = None
    partition_key: str | None = None
    parent_run_id: str | None = None
    worst_outcome_status: str = "ok"
    degraded_count: int = 0
    invocation_id: str | None = None
    output: Any = field(default=None, kw_only=True)
    """What `set_status` was last given: the output, or the error of a failed item."""
    started: list[TaskEntry] = field(default_factory=list, kw_only=True, repr=False)
    """Entries saved for steps that began and have no result yet. A custom store may leave them in `tasks`."""


@runtime_checkable
class CheckpointStore(Protocol):
    """Where an item that runs without Temporal keeps its steps."""

    def load(self, run_id: str) -> RunCheckpoint | None:
        """The item's checkpoint, or `None` if it is unknown."""

    def save_task(self, run_id: str, entry: TaskEntry) -> None:
        """Store an entry. One execution may be saved more than once; appending each time is correct."""

    def set_status(self, run_id: str, status: str, output: Any = None) -> None:
        """Store the item's status, with its output or error."""

    def create(self, checkpoint: RunCheckpoint) -> None:
        """Store a new item."""


@dataclass
class DurableRunConfig:
    """How to open an `Item`. Give the `run_id` of an earlier item to resume it."""

    agent: str
    run_id: str | None = None
    metadata: dict[str, Any] | None = None
    store: CheckpointStore | None = None
    item_id: str | None = None
    partition_key: str | None = None
    parent_run_id: str | None = None
    invocation_id: str | None = None
    input_snapshot: Any = None
    pause_after_degraded: int | None = None
    """The length of the streak that pauses the item: 3 by default, and 0 for none."""
    checks: Sequence[Callable[[Any], Any]] | None = None
    """Each maps a step's result to `None` or a `CheckVerdict`."""


@dataclass
class DurableRunResult:
    """What `Item.complete` and `Item.fail` return."""

    run_id: str
    agent: str
    status: str
    tasks: list[TaskEntry]
    total_duration_ms: int
