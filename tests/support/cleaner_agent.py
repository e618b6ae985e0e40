"""An agent whose tools must not run when the reply that calls them was cut off."""

from provider import calls

from papayya import Agent, tool

DELETE = ("delete_rows", {"table": "orders"})
ran = []


@tool
def delete_rows(table: str, where: str = "true") -> str:
    ran.append((table, where))
    return "deleted"


@tool(needs_approval=True)
def drop_table(table: str) -> str:
    ran.append(("drop", table))
    return "dropped"


class Other(Agent):
    name = "other"


class Cleaner(Agent):
    name, tools, subagents = "cleaner", [delete_rows, drop_table], [Other.handoff, Other.delegate]


def stopped(reason, *wanted):
    reply = calls(*wanted)
    reply["choices"][0]["finish_reason"] = reason
    return reply


def assert_refused(run, reason):
    assert (run.status, run.tool_calls, ran) == ("error", (), [])
    assert "none of its tool calls ran" in run.error and reason in run.error
