"""An agent whose tools use its context, for the tests of runs inside another item."""

from papayya import Agent, tool


@tool
def whose(ctx) -> str:
    return ctx.context["name"]


@tool
def count(ctx) -> int:
    ctx.context["n"] += 1
    return ctx.context["n"]


@tool(needs_approval=True)
def pay() -> str:
    return "paid"


class Clerk(Agent):
    name, model, tools = "clerk", "gpt-4o-mini", [whose, count, pay]
