"""Applies the user's own checks to a step's result, after the inspectors."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from papayya.durable.calls import is_async, name_of
from papayya.durable.judge import Judge
from papayya.durable.outcomes import SEVERITY, CheckVerdict, Verdict
from papayya.durable.waiting import Waiter
from papayya.models.replies import Reply

logger = logging.getLogger("papayya")

Check = Callable[[Any], CheckVerdict | None]


def as_checks(checks: Sequence[Check] | None) -> tuple[Check, ...]:
    if checks is not None and not isinstance(checks, list | tuple):
        raise TypeError(f"checks takes a list of functions, not a {type(checks).__name__}.")
    for check in checks or ():
        if not callable(check) or is_async(check):
            raise TypeError(f"A check must be a plain function of a step's result, not {check!r}.")
    return tuple(checks or ())


def calls_a_model(checks: Sequence[Check], item: str) -> bool:
    return any(isinstance(check, Judge) and check.samples(item) for check in checks)


@dataclass
class Checked:
    verdict: Verdict
    errors: int = 0
    replies: list[Reply] = field(default_factory=list)
    """What the judges' calls used."""


async def apply(checks: Sequence[Check], result: Any, verdict: Verdict, item: str, waiter: Waiter) -> Checked:
    checked = Checked(verdict)
    for check in checks:
        try:
            if not isinstance(check, Judge):
                said = check(result)
            else:
                said = await check.consult(result, waiter, checked.replies) if check.samples(item) else None
            if said is not None and not isinstance(said, CheckVerdict):
                raise TypeError(f"a check returns None or a CheckVerdict, not {type(said).__name__}")
        except Exception as error:
            checked.errors += 1
            name = check.name if isinstance(check, Judge) else name_of(check) or "<lambda>"
            logger.warning("Check %r gave no verdict on a step of item %s: %r", name, item, error)
        else:
            if said is not None and SEVERITY[said.status] > SEVERITY[checked.verdict.status]:
                checked.verdict = Verdict(said.status, "user:" + str(said.reason).removeprefix("user:"))
    return checked
