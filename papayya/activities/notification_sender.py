"""Sends the notifications that the ledger has stored to the webhook, each by a workflow of its own."""

import asyncio
import contextlib
import html
import json
import time
from typing import Any
from urllib.parse import urlencode

from temporalio import activity
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from papayya._control.operator_actions import for_each
from papayya._control.workflow_client import RPC_TIMEOUT, WorkflowClient, in_time
from papayya._ledger.ledger import LedgerUnavailable
from papayya._ledger.rows import notification_rows
from papayya._ledger.rows.notification_rows import Notification
from papayya._util.clock import timestamp
from papayya._util.display_text import counted, cut
from papayya._util.log import logger
from papayya._webhooks import Webhook, signature
from papayya.activities.callback_sender import post_once
from papayya.activities.expected_errors import check_ledger
from papayya.workflows import messages

_CHECK_SECONDS = 1
_LAST_SECONDS = 5
_PAGE = 100


class NotificationSender:
    def __init__(self, workflows: WorkflowClient, webhook: Webhook) -> None:
        self._workflows, self._ledger, self._webhook = workflows, workflows.ledger, webhook
        self.task_queue = messages.notification_queue(workflows.task_queue)

    async def keep_starting(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with contextlib.suppress(RPCError, LedgerUnavailable):
                await self._start_workflows()

    async def finish(self) -> None:
        """Give the latest notifications a first try, since no other process may be up to send them."""
        since = timestamp(time.time() - 60)
        with contextlib.suppress(RPCError, LedgerUnavailable, TimeoutError):
            async with asyncio.timeout(_LAST_SECONDS):
                await self._start_workflows()
                while await self._ledger.read(notification_rows.any_untried, since):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def _start_workflows(self) -> None:
        async def start(id: str) -> None:
            with contextlib.suppress(WorkflowAlreadyStartedError):
                starting = self._workflows.temporal.start_workflow(
                    messages.NOTIFICATION_WORKFLOW,
                    messages.RunWorkflowInput(ledger=self._ledger.id),
                    id=id,
                    task_queue=self.task_queue,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                    rpc_timeout=RPC_TIMEOUT,
                )
                await in_time(starting)

        while ids := await self._ledger.read(notification_rows.unstarted, _PAGE):
            await for_each(ids, start)
            await self._ledger.write(notification_rows.mark_started, ids)

    @activity.defn(name=messages.NOTIFY)
    async def send_notification(self, input: messages.RunWorkflowInput) -> None:
        """Post the notification once, and store the result. It raises to have Temporal try again."""
        id = str(activity.info().workflow_id)
        check_ledger(self._ledger, input.ledger, id)
        if (found := await self._ledger.read(notification_rows.get, id)) is None:
            return
        body, moment = json.dumps(payload(found, self._webhook.dashboard_url)).encode(), str(int(time.time()))
        signed = signature(self._webhook.key, id, moment, body)
        headers = {"webhook-id": id, "webhook-timestamp": moment, "webhook-signature": signed}

        async def store(status: str) -> None:
            if status.startswith("failed"):
                logger.warning(
                    "The webhook was not told of %s for %s (%s).", found.type, found.subject, status
                )
            await self._ledger.write(notification_rows.set_status, id, status)

        await post_once("webhook", self._webhook.url, body, headers, store)


def payload(notification: Notification, dashboard_url: str) -> dict[str, Any]:
    """The body of a delivery. Its `text` is for Slack, which reads nothing else."""
    data, page = notification.data, "run" if notification.type.startswith("run.") else "item"
    url = f"{dashboard_url}/{page}?{urlencode({'id': notification.subject})}"
    text = html.escape(cut(_sentence(notification.type, data), 1000), quote=False)
    shown = {"text": f"{text} <{url}|Open it>", "data": {**data, "url": url}}
    return {"type": notification.type, "timestamp": notification.created_at, **shown}


def _sentence(type: str, data: dict[str, Any]) -> str:
    if type == "approval.waiting":
        arguments = json.dumps(data["arguments"], ensure_ascii=False)
        return f"{data['agent']} waits for approval of {data['name']} {arguments}."
    if type == "question.waiting":
        return f"{data['agent']} asks: {data['question']}"
    run = f"A run of {counted(data['item_count'], 'item')} of {data['agent']}"
    if type == "run.paused":
        return f"{run} has paused: {data['reason']}."
    counts = ", ".join(f"{count:,} {status}" for status, count in data["counts"].items())
    return f"{run} has ended: {counts or 'no items'}."
