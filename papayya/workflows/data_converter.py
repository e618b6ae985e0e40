"""Converts between typed messages and Temporal's payloads, on top of whichever converter a program uses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from temporalio import converter, workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue

from papayya.workflows.messages import Message

CODEC_REMEDY = (
    "Give papayya.configure the same data_converter in every process, and set PAPAYYA_CONFIG to the module "
    "that calls it."
)

_DEFAULT = converter.DefaultPayloadConverter()


class MissingCodec(Exception):
    """A payload has an encoding that this process does not know.

    In a workflow it fails only the current task, which Temporal then retries until another process takes it.
    """


class _Messages(converter.PayloadConverter):
    """A mixin that sends a `Message` as its JSON object, and leaves the encoding to the next class.

    Temporal's default converter takes over for JSON that the next class refuses. Pydantic's converter, for
    one, refuses text with a lone surrogate, which a model may well return.
    """

    def to_payloads(self, values: Sequence[Any]) -> list[Payload]:
        plain = [value.to_wire() if isinstance(value, Message) else value for value in values]
        try:
            return super().to_payloads(plain)  # type: ignore[safe-super]
        except (TypeError, ValueError, RuntimeError):
            return _DEFAULT.to_payloads(plain)

    def from_payloads(self, payloads: Sequence[Payload], type_hints: list[type] | None = None) -> list[Any]:
        hints = [*(type_hints or ()), *[None] * len(payloads)]
        return [self._read(payload, hint) for payload, hint in zip(payloads, hints, strict=False)]

    def _read(self, payload: Payload, hint: type | None) -> Any:
        if isinstance(hint, type) and issubclass(hint, Message):
            return hint.model_validate(self._read(payload, None))
        hints = None if hint is None else [hint]
        try:
            return super().from_payloads([payload], hints)[0]  # type: ignore[safe-super]
        except (KeyError, ValueError, RuntimeError) as error:
            encoding = payload.metadata.get("encoding", b"")
            if isinstance(error, KeyError) and encoding and encoding not in _DEFAULT.converters:
                name = encoding[:50].decode(errors="replace")
                raise MissingCodec(
                    f"This process cannot read a payload with the encoding {name!r}, "
                    f"because it lacks the payload codec. {CODEC_REMEDY}"
                ) from None
            return _DEFAULT.from_payloads([payload], hints)[0]


class _EncodedFailures(converter.FailureConverter):
    """A mixin that moves each failure's message and stack trace into a payload, which a codec encodes."""

    def to_failure(
        self, exception: BaseException, payload_converter: converter.PayloadConverter, failure: Failure
    ) -> None:
        super().to_failure(exception, payload_converter, failure)  # type: ignore[safe-super]
        while True:
            if not failure.HasField("encoded_attributes"):
                attributes = {"message": failure.message, "stack_trace": failure.stack_trace}
                failure.encoded_attributes.CopyFrom(payload_converter.to_payload(attributes))
                failure.message, failure.stack_trace = "Encoded failure", ""
            if not failure.HasField("cause"):
                return
            failure = failure.cause


def adapted(base: converter.DataConverter) -> converter.DataConverter:
    """The same converter, which also knows `Message`. If it has a codec, it encodes failures' text too."""
    payloads, failures = base.payload_converter_class, base.failure_converter_class
    if issubclass(payloads, _Messages):
        return base
    if base.payload_codec is not None:
        failures = type(failures.__name__, (_EncodedFailures, failures), {})
    payloads = type(payloads.__name__, (_Messages, payloads), {})
    return dataclasses.replace(base, payload_converter_class=payloads, failure_converter_class=failures)


DATA_CONVERTER = adapted(converter.DataConverter.default)
"""Every client, worker and replayer of papayya's workflows needs this converter, or another adapted one."""


def decode(arguments: Sequence[RawValue]) -> list[Any] | None:
    """Decode the arguments of a workflow or a signal. Anyone can send those, so bad ones give `None`.

    It raises `MissingCodec` for arguments that another process may be able to read.
    """
    try:
        return workflow.payload_converter().from_payloads([argument.payload for argument in arguments])
    except (KeyError, ValueError, RuntimeError):
        return None
    except MissingCodec:
        if workflow.unsafe.is_replaying():  # Earlier versions took such a signal for a malformed one.
            return None
        raise
