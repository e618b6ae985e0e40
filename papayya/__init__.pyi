# The names that `papayya` exports. Type checkers read this file, and so does `__init__.py`.

from . import compact as compact
from . import db, durable, project
from . import memory as memory
from . import tracing as tracing
from .agents import (
    Agent,
    AgentUpdatedStreamEvent,
    Hooks,
    Interruption,
    LoggingHooks,
    MCPServer,
    Phase,
    RawResponsesStreamEvent,
    Run,
    RunContext,
    RunItemStreamEvent,
    RunState,
    RunStream,
    StreamEvent,
    approval,
    content,
    guardrail,
    tool,
)
from .client._local_runs.frame_run import map_frame
from .client._local_runs.map_and_iter import iter as iter
from .client._local_runs.map_and_iter import map as map
from .client.agent_decorator import agent, schedule, trigger
from .client.client import Client, Papayya, RunResult, papayya
from .context import Session, SessionNotFound, SQLiteSession
from .context.caches import Cache, MemoryCache, SQLiteCache
from .context.knowledge import Knowledge, KnowledgeMatch
from .context.memory import Memory, MemoryMatch
from .durable._outcomes.inspectors import CheckVerdict
from .durable._outcomes.llm_judge import llm_judge
from .durable._waits.events import wait_for
from .durable._waits.timers import sleep
from .durable.decorators import (
    active_item,
    active_run_id,
    idempotency_key,
    llm,
    mark_degraded,
    mark_outcome,
    step,
)
from .durable.item import Item, PapayyaRun
from .errors import (
    ApprovalRejected,
    CreditExhausted,
    DuplicateToolCallError,
    GuardrailTripwireTriggered,
    ItemCancelled,
    MaxTokensExceeded,
    MaxTurnsExceeded,
    ModelBehaviorError,
    NonRetriable,
    OperatorError,
    PapayyaAPIError,
    PapayyaError,
    RunaError,
    RunTimeout,
    ServiceUnavailable,
    UnexpectedError,
    UserError,
    WorkloadPaused,
)
from .evals import Case, CaseReport, Dataset, EvaluationResult, Report, Status
from .models import (
    ConversationItem,
    Model,
    ModelRequest,
    ModelResponse,
    ModelSettings,
    OpenAICompatibleModel,
    StreamDelta,
    Usage,
)
from .models.prices import set_price
from .models.provider_errors import classify_provider_error
from .models.rate_limits import set_rate_limit
from .tracing import Span, Trace, TraceExporter, observe
from .worker.configuration import configure
from .worker.plugin import WorkerPlugin

__all__ = [
    "Agent",
    "AgentUpdatedStreamEvent",
    "ApprovalRejected",
    "Cache",
    "Case",
    "CaseReport",
    "CheckVerdict",
    "Client",
    "ConversationItem",
    "CreditExhausted",
    "Dataset",
    "DuplicateToolCallError",
    "EvaluationResult",
    "GuardrailTripwireTriggered",
    "Hooks",
    "Interruption",
    "Item",
    "ItemCancelled",
    "Knowledge",
    "KnowledgeMatch",
    "LoggingHooks",
    "MCPServer",
    "MaxTokensExceeded",
    "MaxTurnsExceeded",
    "Memory",
    "MemoryCache",
    "MemoryMatch",
    "Model",
    "ModelBehaviorError",
    "ModelRequest",
    "ModelResponse",
    "ModelSettings",
    "NonRetriable",
    "OpenAICompatibleModel",
    "OperatorError",
    "Papayya",
    "PapayyaAPIError",
    "PapayyaError",
    "PapayyaRun",
    "Phase",
    "RawResponsesStreamEvent",
    "Report",
    "Run",
    "RunContext",
    "RunItemStreamEvent",
    "RunResult",
    "RunState",
    "RunStream",
    "RunTimeout",
    "RunaError",
    "SQLiteCache",
    "SQLiteSession",
    "ServiceUnavailable",
    "Session",
    "SessionNotFound",
    "Span",
    "Status",
    "StreamDelta",
    "StreamEvent",
    "Trace",
    "TraceExporter",
    "UnexpectedError",
    "Usage",
    "UserError",
    "WorkerPlugin",
    "WorkloadPaused",
    "active_item",
    "active_run_id",
    "agent",
    "approval",
    "classify_provider_error",
    "configure",
    "content",
    "db",
    "durable",
    "guardrail",
    "idempotency_key",
    "llm",
    "llm_judge",
    "map_frame",
    "mark_degraded",
    "mark_outcome",
    "observe",
    "papayya",
    "project",
    "schedule",
    "set_price",
    "set_rate_limit",
    "sleep",
    "step",
    "tool",
    "trigger",
    "wait_for",
]
