"""Tests an agent with no server, key or network."""

from papayya.testing.hosting import offline
from papayya.testing.models import ScriptedModel, tool_call

__all__ = ["ScriptedModel", "offline", "tool_call"]
