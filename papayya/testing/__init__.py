"""Helpers for testing an agent with no server, API key or network."""

from papayya.testing.offline_mode import offline
from papayya.testing.scripted_model import ScriptedModel, tool_call

__all__ = ["ScriptedModel", "offline", "tool_call"]
