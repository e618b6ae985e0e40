"""Sends the final record of an item or a run to its `callback_url`."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from temporalio import activity

from papayya._ledger.ledger import Ledger
from papayya._ledger.reports import summaries
from papayya._ledger.rows import item_rows, run_rows
from papayya._serialization import previews, values
from papayya._util.threads import in_thread
from papayya.activities.expected_errors import check_ledger, expected_error
from papayya.durable._records import client_records
from papayya.models.provider_errors import is_transient_status, retry_after
from papayya.workflows import messages
from papayya.workflows.callback_delivery import MAX_TRIES, TRY_SECONDS

_MAX_DELAY_SECONDS = 600


class CallbackSender:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    @activity.defn(name=messages.CALLBACK)
    async def send_callback(self, input: messages.RunWorkflowInput) -> None:
        """Post the record once, and store the result. It raises to have Temporal try again."""
        info, ledger = activity.info(), self._ledger
        id, is_run = str(info.workflow_id), info.workflow_type == messages.RUN_WORKFLOW
        check_ledger(ledger, input.ledger, id)
        url, record = await ledger.read(_final_record, id, is_run)
        body = json.dumps(previews.plain(values.encode_lossy(record))).encode()
        headers = {"Idempotency-Key": str(info.workflow_run_id)}
        await post_once(
            "callback", url, body, headers, lambda how: ledger.write(_store_status, id, is_run, how)
        )


async def post_once(
    what: str, url: str, body: bytes, headers: dict[str, str], store: Callable[[str], Awaitable[None]]
) -> None:
    """Post JSON from an activity, and `store` how that went. It raises to have Temporal try again."""
    delay, final = None, activity.info().attempt >= MAX_TRIES
    try:
        async with asyncio.timeout(TRY_SECONDS):
            response = await in_thread(lambda: _post(url, body, headers), name="papayya-post")
    except Exception as error:  # Its message may quote the URL, which may hold a secret.
        problem = f"no answer ({type(error).__name__})"
    else:
        if response.is_success:
            return await store("delivered")
        problem, delay = f"status {response.status_code}", retry_after(response)
        final = final or not is_transient_status(response.status_code)
    await store(f"{'failed' if final else 'retrying'}: {problem}")
    wait = timedelta(seconds=min(delay, _MAX_DELAY_SECONDS)) if delay else None
    raise expected_error(f"The {what} got {problem}.", non_retryable=final, next_retry_delay=wait)


def _post(url: str, body: bytes, headers: dict[str, str]) -> Any:
    import httpx2  # Few processes ever need it.

    headers = {"Content-Type": "application/json", **headers}
    with httpx2.stream("POST", url, content=body, headers=headers, timeout=TRY_SECONDS) as response:
        return response


def _final_record(db: sa.Connection, id: str, is_run: bool) -> tuple[str, object]:
    if is_run and (summary := summaries.summary(db, id)):
        return summary.run.callback_url or "", client_records.run_record(summary)
    [(row, stored)] = item_rows.with_values(db, [id])
    return row.callback_url or "", client_records.item_record(row, stored)


def _store_status(db: sa.Connection, id: str, is_run: bool, status: str) -> None:
    if is_run:
        run_rows.update(db, id, callback_status=status)
    else:
        item_rows.update(db, item_rows.lock(db, id), callback_status=status)
