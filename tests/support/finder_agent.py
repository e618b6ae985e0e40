"""An agent for the tests of compaction, and a reply that calls its tool three times."""

from provider import calls

from papayya import Agent, tool

THREE = calls(*[("look", {"n": n}) for n in range(3)], text="Looking.")


@tool
def look(n: int):
    return f"found {n}"


class Finder(Agent):
    name, model, tools = "finder", "gpt-4o-mini", [look]
