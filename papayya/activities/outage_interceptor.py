"""Keeps outages from filling the log with tracebacks. The code that waits out an outage logs it once."""

from typing import Any

from temporalio import worker
from temporalio.service import RPCError, RPCStatusCode

from papayya._ledger.ledger import LedgerUnavailable
from papayya.activities.expected_errors import expected_error
from papayya.errors import NotFound

_UNREACHABLE = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)


class OutageInterceptor(worker.Interceptor):
    """Marks an activity's error as expected if the ledger or Temporal was unreachable. It is still retried.

    It does the same for `NotFound`, because the next try reports an item or a run that the ledger lacks.
    """

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Inbound(next)


class _Inbound(worker.ActivityInboundInterceptor):
    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        try:
            return await self.next.execute_activity(input)
        except (LedgerUnavailable, RPCError, NotFound) as error:
            if isinstance(error, RPCError) and error.status not in _UNREACHABLE:
                raise
            raise expected_error(str(error), type=type(error).__name__) from None
