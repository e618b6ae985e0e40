"""Models: how they are asked, and their usage, prices and errors."""

from papayya.models._openai.compatible_model import OpenAICompatibleModel
from papayya.models.interface import (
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
from papayya.models.providers import check_model_name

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
