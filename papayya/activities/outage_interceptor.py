"""Has an activity that meets an outage retried without a traceback. The outage is logged where items wait."""

from typing import Any

from temporalio import worker
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from papayya._ledger.ledger import LedgerUnavailable
from papayya.errors import PapayyaAPIError

_SILENCE = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)


class OutageInterceptor(worker.Interceptor):
    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Inbound(next)


class _Inbound(worker.ActivityInboundInterceptor):
    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        try:
            return await self.next.execute_activity(input)
        except (LedgerUnavailable, RPCError, PapayyaAPIError) as error:
            if isinstance(error, RPCError) and error.status not in _SILENCE:
                raise
            # The next attempt reports an item or a run that the ledger lacks.
            if isinstance(error, PapayyaAPIError) and error.status != 404:
                raise
            raise ApplicationError(
                str(error), type=type(error).__name__, category=ApplicationErrorCategory.BENIGN
            ) from None
