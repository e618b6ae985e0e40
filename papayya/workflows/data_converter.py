"""Converts between typed messages and Temporal's JSON payloads."""

from collections.abc import Sequence
from typing import Any

from temporalio import converter, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from papayya.workflows.messages import Message


class _JSONConverter(converter.JSONPlainPayloadConverter):
    """Temporal's own JSON converter, which also knows `Message`. It treats other values as usual."""

    def to_payload(self, value: Any) -> Payload | None:
        return super().to_payload(value.to_wire() if isinstance(value, Message) else value)

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        if isinstance(type_hint, type) and issubclass(type_hint, Message):
            return type_hint.model_validate(super().from_payload(payload))
        return super().from_payload(payload, type_hint)


class _PayloadConverter(converter.CompositePayloadConverter):
    def __init__(self) -> None:
        usual = converter.DefaultPayloadConverter.default_encoding_payload_converters
        super().__init__(*(_JSONConverter() if each.encoding == "json/plain" else each for each in usual))


DATA_CONVERTER = converter.DataConverter(payload_converter_class=_PayloadConverter)
"""Every client, worker and replayer of papayya's workflows needs this converter."""


def decode(arguments: Sequence[RawValue]) -> list[Any] | None:
    """Decode the arguments of a workflow or a signal. Anyone can send those, so bad ones give `None`."""
    try:
        return workflow.payload_converter().from_payloads([argument.payload for argument in arguments])
    except (KeyError, ValueError, RuntimeError):
        return None
