"""Lists a workflow's signals for Temporal's Web UI, which offers them under "Send a Signal".

Each workflow takes every signal through one dynamic handler, so that a malformed one is recorded with
its reason. With a named handler, the SDK would drop such a signal. But the SDK lists only named handlers.
"""

from typing import Any

from temporalio import worker, workflow
from temporalio.api.sdk.v1 import WorkflowInteractionDefinition, WorkflowMetadata
from temporalio.common import RawValue
from temporalio.converter import PayloadConverter

_METADATA_QUERY = "__temporal_workflow_metadata"


class MenuInterceptor(worker.Interceptor):
    """Puts a workflow's `signal_menu` attribute, which maps names to descriptions, into its metadata."""

    def workflow_interceptor_class(
        self, input: worker.WorkflowInterceptorClassInput
    ) -> type[worker.WorkflowInboundInterceptor]:
        return _Inbound


class _Inbound(worker.WorkflowInboundInterceptor):
    async def handle_query(self, input: worker.HandleQueryInput) -> Any:
        answer = await super().handle_query(input)
        if input.query != _METADATA_QUERY:
            return answer
        converter = PayloadConverter.default
        metadata = converter.from_payload(answer.payload, WorkflowMetadata)
        del metadata.definition.signal_definitions[:]  # The dynamic handler is listed with an empty name.
        metadata.definition.signal_definitions.extend(
            WorkflowInteractionDefinition(name=name, description=description)
            for name, description in getattr(workflow.instance(), "signal_menu", {}).items()
        )
        return RawValue(converter.to_payload(metadata))
