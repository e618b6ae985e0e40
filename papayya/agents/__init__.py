"""Agents: a turn loop whose model calls, tools and guardrails are the steps of an item."""

from papayya.agents import content
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.agent import Agent
from papayya.agents.approvals import Interruption
from papayya.agents.content import MessageContent
from papayya.agents.definition import Subagent
from papayya.agents.guardrails import (
    BoundGuardrail,
    Guardrail,
    GuardrailAudit,
    GuardrailResult,
    GuardrailResults,
    GuardrailVerdict,
    Phase,
    guardrail,
)
from papayya.agents.hooks import AgentLike, Hooks, LoggingHooks
from papayya.agents.run_result import Run, RunStatus, ToolCall
from papayya.agents.run_state import RunState, Transcript
from papayya.agents.run_stream import RunStream
from papayya.agents.stream_events import (
    AgentUpdatedStreamEvent,
    RawResponsesStreamEvent,
    RunItemStreamEvent,
    StreamEvent,
)
from papayya.agents.tools.approval_rules import approval
from papayya.agents.tools.function_tool import FunctionTool, tool
from papayya.agents.tools.mcp_servers import MCPServer
from papayya.errors import (
    DuplicateToolCallError,
    GuardrailTripwireTriggered,
    MaxTokensExceeded,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OperatorError,
    RunaError,
    RunTimeout,
    ServiceUnavailable,
    UnexpectedError,
    UserError,
)

__all__ = [
    "Agent",
    "AgentLike",
    "AgentUpdatedStreamEvent",
    "BoundGuardrail",
    "DuplicateToolCallError",
    "FunctionTool",
    "Guardrail",
    "GuardrailAudit",
    "GuardrailResult",
    "GuardrailResults",
    "GuardrailTripwireTriggered",
    "GuardrailVerdict",
    "Hooks",
    "Interruption",
    "LoggingHooks",
    "MCPServer",
    "MaxTokensExceeded",
    "MaxTurnsExceeded",
    "MessageContent",
    "ModelBehaviorError",
    "OperatorError",
    "Phase",
    "RawResponsesStreamEvent",
    "Run",
    "RunContext",
    "RunItemStreamEvent",
    "RunState",
    "RunStatus",
    "RunStream",
    "RunTimeout",
    "RunaError",
    "ServiceUnavailable",
    "StreamEvent",
    "Subagent",
    "ToolCall",
    "Transcript",
    "UnexpectedError",
    "UserError",
    "approval",
    "content",
    "guardrail",
    "tool",
]
