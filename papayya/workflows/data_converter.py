"""Decodes the arguments of a workflow or a signal, which anyone may have sent."""

from collections.abc import Sequence
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue


def decode(arguments: Sequence[RawValue]) -> list[Any] | None:
    try:
        return workflow.payload_converter().from_payloads([argument.payload for argument in arguments])
    except (KeyError, ValueError, RuntimeError):
        return None
