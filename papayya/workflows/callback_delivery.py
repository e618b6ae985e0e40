"""Has the final record of an item or a run sent to its `callback_url`."""

import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from papayya.workflows import messages

ATTEMPTS = 14
"""They span about 50 minutes."""
ATTEMPT_SECONDS = 10


async def deliver_callback(ledger: str | None) -> None:
    """The address stays in the ledger, since it may hold a secret. So does what became of the call."""
    with contextlib.suppress(ActivityError):
        await workflow.execute_activity(
            messages.CALLBACK,
            messages.RunWorkflowInput(ledger=ledger).to_wire(),
            start_to_close_timeout=timedelta(seconds=2 * ATTEMPT_SECONDS),
            retry_policy=RetryPolicy(maximum_attempts=ATTEMPTS, maximum_interval=timedelta(minutes=10)),
        )
