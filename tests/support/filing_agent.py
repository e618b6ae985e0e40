"""An agent whose tools handle personal data, for the tests of what traces withhold."""

from papayya import Agent, tool

SSN = "078-05-1120"


@tool
def file(person: dict):
    return {"saved": [person]}


@tool(retries=1)
def fail(person: dict):
    error = RuntimeError(f"cannot save {person}, ssn={SSN}")
    error.headers = {"retry-after": "0"}
    raise error


@tool(needs_approval=True)
def pay(person: dict | None = None):
    return "paid"


class Clerk(Agent):
    name, model, tools = "clerk", "gpt-4o-mini", [file, fail, pay]
