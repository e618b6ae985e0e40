"""Has an activity that meets an outage of the ledger retried without a traceback. The ledger logs it once."""

from typing import Any

from temporalio import worker
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from papayya.db.ledger import LedgerUnavailable


class OutageInterceptor(worker.Interceptor):
    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Inbound(next)


class _Inbound(worker.ActivityInboundInterceptor):
    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        try:
            return await self.next.execute_activity(input)
        except LedgerUnavailable as error:
            raise ApplicationError(
                str(error), type="LedgerUnavailable", category=ApplicationErrorCategory.BENIGN
            ) from None
