"""Keeps a process that lacks a task queue's payload codec from using that task queue.

Such a process could not read what the others send, and would write users' text to Temporal unencoded.
"""

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, WorkflowSerializationContext

from papayya._ledger.ledger import Ledger
from papayya._ledger.ownership import fleet
from papayya.errors import SetupError
from papayya.workflows.data_converter import CODEC_REMEDY

_TEXT = "papayya"


async def sample_of(client: Client) -> bytes | None:
    """A fixed text as the client's codec encodes it, or `None` if no codec changes it."""
    converter = _converter(client)
    [payload] = await converter.encode([_TEXT])
    return None if payload == converter.payload_converter.to_payload(_TEXT) else payload.SerializeToString()


async def check(client: Client, ledger: Ledger, task_queue: str) -> None:
    """Raise `SetupError` unless the client can decode the sample that the ledger has for the task queue."""
    if (stored := await ledger.read(fleet.codec_sample, task_queue)) is None:
        return
    try:
        if await _converter(client).decode([Payload.FromString(stored)]) == [_TEXT]:
            return
    except Exception:  # A codec is the user's code, and may raise anything for a key that it lacks.
        pass
    has = "none" if client.data_converter.payload_codec is None else "another codec or key"
    raise SetupError(
        f"The task queue {task_queue!r} uses a payload codec, and this process has {has}. {CODEC_REMEDY}"
    )


def _converter(client: Client) -> DataConverter:
    """A codec may choose its key by namespace or workflow, so it is given both."""
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=_TEXT)
    return client.data_converter.with_context(context)
