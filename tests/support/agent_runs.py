"""What the tests of agents share: a few agents and tools, and ways to read a run."""

import asyncio
from dataclasses import dataclass

from provider import calls

from papayya import Agent, approval, tool


class Helper(Agent):
    name = "helper"
    instructions = "Help."


@tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


@dataclass
class Spot:
    x: int


@dataclass
class Till:
    paid: list


@approval
def is_large(amount, ctx):
    return amount > 10


@tool(needs_approval=is_large)
def refund(ctx, amount: int):
    ctx.context.paid.append(amount)
    return f"refunded {amount}"


class Support(Agent):
    name, instructions, tools = "support", "support", (refund,)


def refunds(*amounts):
    """A reply that calls `refund` for each amount, with the ids `c<amount>`."""
    return calls(*(("refund", {"amount": amount}, f"c{amount}") for amount in amounts))


@tool
def look_up(ctx, order: int):
    ctx.context["seen"].append(order)
    return "shipped"


class Orders(Agent):
    """Knows about orders."""

    name, instructions, tools = "Order Desk", "orders", (look_up,)


class Front(Agent):
    name, instructions, subagents = "front", "front", (Orders,)


def tree(rows):
    """A trace's rows as nested tuples of label and name."""
    return [(row.label, row.name, *tree(row.children)) for row in rows]


def read_stream(agent, message="Go"):
    """Stream a run. Returns the run, its events in brief, and its text as a reader rebuilds it."""

    async def main():
        stream, seen, text = agent.run_streamed(message), [], ""
        async for event in stream:
            assert stream.run is None
            if event.type == "raw_response_event":
                text += event.data.text or ""
            elif event.type == "agent_updated_stream_event":
                seen.append(event.new_agent.name)
            else:
                seen.append(event.name)
                text = "" if event.name in ("message_output_reset", "tool_output") else text
        return stream.run, seen, text

    return asyncio.run(main())


def streamed(agent):
    """Stream a run to its end, and return the run."""

    async def read():
        stream = agent.run_streamed("Go")
        return [event async for event in stream] and stream.run

    return asyncio.run(read())
