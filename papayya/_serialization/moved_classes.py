"""Translates the names that earlier releases stored for papayya's own classes.

A stored value or exception names its class as `module:qualname`. A user's class that has moved is found by
a search, but that search skips installed packages. So whenever a class of ours that can be stored is moved
or renamed, it needs a line here, and the lines that pointed to its last place must be updated.
"""

_MODULES = {
    "agents.contexts": "agents._run_context.run_context",
    "agents.mcp_results": "agents.tools.mcp_results",
    "agents.results": "agents.run_result",
    "agents.signatures": "agents.tools.parameters",
    "agents.spans": "agents.run_result",
    "agents.states": "agents.run_state",
    "agents.streams": "agents.stream_events",
    "agents.tools": "agents.tools.function_tool",
    "context.ingesting": "context._knowledge.ingestion",
    "db.ledger": "_ledger.ledger",
    "durable.judge": "durable._outcomes.llm_judge",
    "durable.outcomes": "durable._outcomes.inspectors",
    "evals.cases": "agents._evaluation.cases",
    "evals.reports": "agents._evaluation.reports",
    "models.assembly": "models._wire.stream_assembly",
    "models.types": "models.interface",
    "serve.keys": "serve._http.api_keys",
    "tracing.traces": "tracing.spans",
    "worker.stopping": "worker.shutdown",
}
"""For each old module under `papayya`, the module that has its classes now."""

_CLASSES = {
    "agents.approvals:ApprovalRule": "agents.tools.approval_rules:ApprovalRule",
    "agents.mcp:RemoteError": "agents.tools.mcp_results:RemoteError",
    "agents.subagents:Subagent": "agents.definition:Subagent",
    "agents.subagents:Transfer": "agents.definition:Transfer",
}
"""The classes that were renamed, or that did not move with the rest of their module."""


def current_name(stored: str) -> str:
    """Today's `module:qualname` for a stored one. A name that has not changed is returned as it is."""
    if (name := stored.removeprefix("papayya.")) == stored:
        return stored
    module, _, qualname = name.partition(":")
    return "papayya." + _CLASSES.get(name, f"{_MODULES.get(module, module)}:{qualname}")
