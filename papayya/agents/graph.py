"""Draws an agent, with its tools, MCP servers and subagents."""

from typing import Any

from papayya.agents.definition import AgentDefinition
from papayya.agents.subagents import reachable_agents
from papayya.errors import UserError


def draw(root: AgentDefinition) -> Any:
    """Return a `graphviz.Digraph` in which a delegate's edge is dotted and a handoff's is dashed."""
    try:
        import graphviz
    except ModuleNotFoundError:
        raise UserError("Agent.graph needs the graphviz package. Run `pip install graphviz`.") from None
    graph = graphviz.Digraph()
    nodes: dict[int, str] = {}

    def node(thing: object, label: str, shape: str) -> str:
        if id(thing) not in nodes:
            nodes[id(thing)] = f"n{len(nodes)}"
            graph.node(nodes[id(thing)], graphviz.escape(label), shape=shape)
        return nodes[id(thing)]

    for agent in reachable_agents(root):
        start = node(agent, agent.name, "box")
        for tool in agent.tools:
            if tool.delegate is None:
                graph.edge(start, node(tool, tool.name, "ellipse"))
            else:
                graph.edge(start, node(tool.delegate, tool.delegate.name, "box"), style="dotted")
        for server in agent.mcp_servers:
            graph.edge(start, node(server, server.title, "cylinder"))
        for target in agent.handoffs:
            graph.edge(start, node(target, target.name, "box"), style="dashed")
    return graph
