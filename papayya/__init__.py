"""Durable AI agents and LLM batch jobs on Temporal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from papayya import db, durable, project
    from papayya.agents import (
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
    from papayya.client._local_runs.map_and_iter import iter as iter
    from papayya.client._local_runs.map_and_iter import map as map
    from papayya.client.agent_decorator import agent, schedule, trigger
    from papayya.client.client import Client, Papayya, RunResult, papayya
    from papayya.context import (
        Cache,
        Knowledge,
        KnowledgeMatch,
        Memory,
        MemoryCache,
        MemoryMatch,
        Session,
        SessionNotFound,
        SQLiteCache,
        SQLiteSession,
    )
    from papayya.durable._outcomes.inspectors import CheckVerdict
    from papayya.durable._outcomes.judge import llm_judge
    from papayya.durable.decorators import (
        active_item,
        active_run_id,
        idempotency_key,
        llm,
        mark_degraded,
        mark_outcome,
        sleep,
        step,
    )
    from papayya.durable.item import Item, PapayyaRun
    from papayya.errors import (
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
    from papayya.evals import Case, CaseReport, Dataset, EvaluationResult, Report, Status
    from papayya.models import (
        ConversationItem,
        Model,
        ModelRequest,
        ModelResponse,
        ModelSettings,
        OpenAICompatibleModel,
        StreamDelta,
        Usage,
    )
    from papayya.models.prices import set_price
    from papayya.models.provider_errors import classify_provider_error
    from papayya.tracing import Span, Trace, TraceExporter, observe
    from papayya.worker.plugin import WorkerPlugin

# `map` and `iter` are left out, so that a star import does not hide the built-ins.
__all__ = [
    "Agent",
    "AgentUpdatedStreamEvent",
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
    "content",
    "db",
    "durable",
    "guardrail",
    "idempotency_key",
    "llm",
    "llm_judge",
    "mark_degraded",
    "mark_outcome",
    "observe",
    "papayya",
    "project",
    "schedule",
    "set_price",
    "sleep",
    "step",
    "tool",
    "trigger",
]

# Each name is loaded on first use, so that a program pays only for the parts that it needs.
_EXPORTS = {
    "agents": """Agent AgentUpdatedStreamEvent Hooks Interruption LoggingHooks MCPServer Phase Run RunContext
        RawResponsesStreamEvent RunItemStreamEvent RunState RunStream StreamEvent approval content guardrail
        tool""",
    "client.client": "Client Papayya RunResult papayya",
    "client.agent_decorator": "agent schedule trigger",
    "client._local_runs.map_and_iter": "iter map",
    "context": """Cache Knowledge KnowledgeMatch Memory MemoryCache MemoryMatch SQLiteCache SQLiteSession
        Session SessionNotFound""",
    "durable.decorators": """active_item active_run_id idempotency_key llm mark_degraded mark_outcome sleep
        step""",
    "durable.item": "Item PapayyaRun",
    "durable._outcomes.judge": "llm_judge",
    "durable._outcomes.inspectors": "CheckVerdict",
    "errors": """CreditExhausted DuplicateToolCallError GuardrailTripwireTriggered ItemCancelled
        MaxTokensExceeded MaxTurnsExceeded ModelBehaviorError NonRetriable OperatorError PapayyaAPIError
        PapayyaError RunTimeout RunaError ServiceUnavailable UnexpectedError UserError WorkloadPaused""",
    "evals": "Case CaseReport Dataset EvaluationResult Report Status",
    "models": """ConversationItem Model ModelRequest ModelResponse ModelSettings OpenAICompatibleModel
        StreamDelta Usage""",
    "models.prices": "set_price",
    "models.provider_errors": "classify_provider_error",
    "tracing": "Span Trace TraceExporter observe",
    "worker.plugin": "WorkerPlugin",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("compact", "db", "durable", "memory", "project", "tracing"):
            return importlib.import_module(f"papayya.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'papayya' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"papayya.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_HOMES})
