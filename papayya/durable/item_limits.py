"""The limits of an item, or of an agent that is called inside one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from papayya._util.options import check_count

if TYPE_CHECKING:
    from papayya.durable._outcomes.custom_checks import Check


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_steps: int | None = None
    max_duration_seconds: float | None = None
    budget_nanos: int | None = None
    pause_after_degraded: int | None = None
    checks: tuple["Check", ...] = ()

    def __post_init__(self) -> None:
        for option in ("max_steps", "max_duration_seconds"):
            if (limit := getattr(self, option)) is not None and not limit > 0:
                raise ValueError(f"{option} must be positive, not {limit!r}. Leave it out for no limit.")
        check_count("pause_after_degraded", self.pause_after_degraded, 0)
