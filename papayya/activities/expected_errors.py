"""Errors that activities raise in the normal course of things, which Temporal logs without a traceback."""

import functools
from typing import Any

from temporalio import worker
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from papayya._ledger.ledger import Ledger, LedgerUnavailable
from papayya._util.log import logger
from papayya.errors import NotFound, PapayyaAPIError

_UNREACHABLE = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)

expected_error = functools.partial(ApplicationError, category=ApplicationErrorCategory.BENIGN)


def check_ledger(ledger: Ledger, wanted_id: str | None, item: str) -> None:
    """Refuse another ledger's item. The activity is retried, and may reach a process that has that ledger."""
    if wanted_id not in (None, ledger.id):
        raise expected_error(
            f"Item {item!r} is in a different ledger from this process's ({ledger.location}). "
            "Give every worker and client of this task queue the same PAPAYYA_DATABASE_URL.",
            type="WrongLedger",
        )


def missing_from_ledger(ledger: Ledger, kind: str, id: str) -> ApplicationError:
    """Log that an item or a run has a workflow but no row, and return the error that ends the workflow."""
    message = (
        f"The {kind} {id!r} has a workflow but is not in the ledger ({ledger.location}), which was "
        "probably restored from an older backup. Its input is lost, so submit it again."
    )
    logger.warning("%s", message)
    return expected_error(message, type="InputError", non_retryable=True)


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
            # Temporal's history names the public class, not its subclasses.
            kind = PapayyaAPIError if isinstance(error, NotFound) else type(error)
            raise expected_error(str(error), type=kind.__name__) from None
