"""The workflow that delivers one notification. Its id is the notification's."""

from temporalio import workflow

from papayya.workflows import messages
from papayya.workflows.callback_delivery import deliver


@workflow.defn(name=messages.NOTIFICATION_WORKFLOW, sandboxed=False)
class NotificationWorkflow:
    @workflow.run
    async def run(self, input: messages.RunWorkflowInput) -> None:
        await deliver(messages.NOTIFY, input.ledger)
