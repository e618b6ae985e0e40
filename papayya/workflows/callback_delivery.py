"""Schedules the activity that posts a notification, or a final record to its `callback_url`."""

import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

from papayya.workflows import messages

MAX_TRIES = 14
"""With the delays between them, the tries span about 50 minutes."""
TRY_SECONDS = 10


async def deliver(activity: str, ledger: str | None) -> None:
    """Wait until the post is delivered or given up. The activity records which in the ledger.

    The activity also finds the URL itself. A URL may hold a secret, so it is kept out of history.
    """
    with contextlib.suppress(ActivityError):
        await workflow.execute_activity(
            activity,
            messages.RunWorkflowInput(ledger=ledger),
            start_to_close_timeout=timedelta(seconds=2 * TRY_SECONDS),
            retry_policy=RetryPolicy(maximum_attempts=MAX_TRIES, maximum_interval=timedelta(minutes=10)),
        )
