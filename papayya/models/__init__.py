"""Models: how they are asked, and their usage, prices and errors."""

from papayya.models.chat import OpenAICompatibleModel
from papayya.models.providers import check_model_name
from papayya.models.types import (
    ConversationItem,
    InputTokensDetails,
    Model,
    ModelRequest,
    ModelResponse,
    ModelSettings,
    OutputTokensDetails,
    StreamDelta,
    ToolSchema,
    Usage,
)

__all__ = [
    "ConversationItem",
    "InputTokensDetails",
    "Model",
    "ModelRequest",
    "ModelResponse",
    "ModelSettings",
    "OpenAICompatibleModel",
    "OutputTokensDetails",
    "StreamDelta",
    "ToolSchema",
    "Usage",
    "check_model_name",
]
