"""Finds the policy that applies to the running code."""

import contextvars
import dataclasses
from collections.abc import Mapping
from typing import Any

from papayya import _runtime
from papayya._redaction.policy import Policy

overrides: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar(
    "papayya_policy", default=None
)
"""The options that this task has set with `observe.scoped`."""


def current_policy() -> Policy:
    """The runtime's policy, with this task's overrides."""
    default, options = _runtime.current().policy, overrides.get()
    return dataclasses.replace(default, **options) if options else default
