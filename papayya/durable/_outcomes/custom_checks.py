"""Applies the user's own checks to a step's result, after the built-in inspection."""

from collections.abc import Sequence
from typing import Any

from papayya._statuses import Outcome
from papayya._util.introspection import is_async, name_of
from papayya._util.log import logger
from papayya.durable import active_context
from papayya.durable._metering.call_meter import CallMeter
from papayya.durable._outcomes.inspectors import SEVERITY, Check, CheckVerdict, Verdict
from papayya.durable._outcomes.llm_judge import Judge
from papayya.durable._steps.waiter import Waiter


def as_checks(checks: Sequence[Check] | None) -> tuple[Check, ...]:
    """Check the `checks` option. Raises `TypeError` unless it is `None` or a list of sync functions."""
    if checks is not None and not isinstance(checks, list | tuple):
        raise TypeError(f"checks takes a list of functions, not a {type(checks).__name__}.")
    for check in checks or ():
        if not callable(check) or is_async(check):
            raise TypeError(f"A check must be a plain function of a step's result, not {check!r}.")
    return tuple(checks or ())


class CheckRunner:
    """Runs the checks of one call, and counts their errors. Their model requests go on the call's meter."""

    def __init__(self, meter: CallMeter, waiter: Waiter) -> None:
        self._meter, self._item, self._waiter = meter, meter.attempt.id, waiter
        self.errors = 0

    async def apply(self, checks: Sequence[Check], result: Any, verdict: Verdict) -> Verdict:
        """The worst of `verdict` and the checks' verdicts. A check that raises is logged and skipped."""
        for check in checks:
            try:
                with active_context.checking(self._meter):
                    said = await self._judge(check, result) if isinstance(check, Judge) else check(result)
                if said is not None and not isinstance(said, CheckVerdict):
                    raise TypeError(f"a check returns None or a CheckVerdict, not {type(said).__name__}")
            except Exception as error:
                self.errors += 1
                name = check.name if isinstance(check, Judge) else name_of(check) or "<lambda>"
                logger.warning("Check %r gave no verdict on a step of item %s: %r", name, self._item, error)
            else:
                if said is not None and SEVERITY[said.status] > SEVERITY[verdict.status]:
                    verdict = Verdict(Outcome(said.status), "user:" + str(said.reason).removeprefix("user:"))
        return verdict

    async def _judge(self, judge: Judge, result: Any) -> CheckVerdict | None:
        """Ask a judge, if it samples this item. Its call is reserved and billed like a step's own."""
        if not judge.samples(self._item):
            return None
        meter, waiter = self._meter, self._waiter
        ask = await judge.prepare(waiter)
        await meter.ask_again(waiter, f"judge:{judge.name}")
        try:
            response = await judge.consult(ask, result, waiter)
        except Exception as error:
            meter.note_error(error)
            raise
        meter.note_result(response, is_free=isinstance(response, str))
        return judge.verdict(response)
