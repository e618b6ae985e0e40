"""Describes an agent's definition, so that an evaluation is continued only while its agent is unchanged."""

import contextlib
import inspect
from typing import Any

from papayya._serialization import digests, values
from papayya.agents.definition import AgentDefinition
from papayya.agents.subagents import reachable_agents, reachable_guardrails
from papayya.context import Knowledge, Memory
from papayya.models.providers import name_of


def describe(root: AgentDefinition) -> Any:
    """Everything about an agent and its subagents that a grade depends on, as plain data.

    Its digest is stored with the evaluation's run. If its layout changes, interrupted evaluations start over.
    """
    guardrails = [[each.phase, _code(each.predicate)] for each in reachable_guardrails(root)]
    return [[_settings(agent) for agent in reachable_agents(root)], guardrails]


def _settings(agent: AgentDefinition) -> Any:
    instructions, output_type = _code(agent.instructions), _code(agent.output_type)
    return [
        [name_of(agent.model), instructions, output_type, vars(agent.model_settings)],
        [agent.name, agent.max_turns, agent.max_tokens, agent.timeout, agent.budget_usd],
        [_code(each) for each in (agent.memory, agent.knowledge, agent.compactor)],
        [[tool.name, tool.description, _code(tool._func), _code(_approval(tool))] for tool in agent.tools],
        [server._key for server in agent.mcp_servers],
    ]


def _approval(tool: Any) -> Any:
    return getattr(tool.needs_approval, "_func", tool.needs_approval)


def _code(value: Any) -> Any:
    """A function's or class's source, with the strings that it refers to. Otherwise, a value's digest."""
    if isinstance(value, Memory | Knowledge):
        return [value.model, value.dimensions, str(getattr(value, "directory", ""))]
    with contextlib.suppress(TypeError, OSError, ValueError):
        used = inspect.getclosurevars(value) if inspect.isfunction(value) else None
        variables = {**used.globals, **used.nonlocals} if used else {}
        # A string may be a prompt. Other values may be state, which differs from one start to the next.
        return [inspect.getsource(value), {name: v for name, v in variables.items() if isinstance(v, str)}]
    return digests.fingerprint(values.encode_lossy(value))
