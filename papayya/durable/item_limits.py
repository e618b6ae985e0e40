"""The limits of an item, and of an agent that is called inside one."""

from dataclasses import dataclass

from papayya._util.options import CountOrZero, check_value
from papayya.durable._outcomes.inspectors import Check
from papayya.durable._records.call_notes import call_notes
from papayya.durable.types import TaskEntry


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The options of `@agent` that apply within one item. `None` means that the option was not given."""

    max_steps: int | None = None
    max_duration_seconds: float | None = None
    budget_nanos: int | None = None
    pause_after_degraded: int | None = None
    checks: tuple[Check, ...] = ()
    require_named_approver: bool = False

    def __post_init__(self) -> None:
        for option in ("max_steps", "max_duration_seconds"):
            if (limit := getattr(self, option)) is not None and not limit > 0:
                raise ValueError(f"{option} must be positive, not {limit!r}. Leave it out for no limit.")
        check_value("pause_after_degraded", self.pause_after_degraded, CountOrZero)
        if not isinstance(given := self.require_named_approver, bool):
            raise ValueError(f"require_named_approver takes True or False, not {given!r}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class NestedAgent:
    """One call of an agent inside another item. Its limits cover only the steps of that call."""

    id: str
    """The same in every attempt. Each entry of the call has it in `CallNotes.joins`."""
    name: str
    limits: Limits
    owner: object
    """The fences of the attempt that made the call. Another item's steps are not held to these limits."""
    began_ms: int
    """How long the item had run when this attempt made the call."""

    def covers(self, entry: TaskEntry) -> bool:
        """Whether the entry is of a step in this call."""
        return self.id in call_notes(entry).joins
