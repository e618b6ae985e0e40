"""A context from a file, the client or Temporal's CLI gets the type that the agent declares."""

import json

from provider import calls, echo, play

APP = """
    from dataclasses import dataclass

    @dataclass
    class Account:
        seats: int

    @tool
    def look(ctx: papayya.RunContext[Account]) -> str:
        return f"{type(ctx.context).__name__} {ctx.context.seats + 1}"

    class Desk(Agent):
        name, tools = "desk", [look]
"""


def test_each_way_of_starting_from_json(project, model):
    model.respond = play(calls("look"), echo)
    project.write(APP)
    (project.folder / "bad.csv").write_text("message,seats\nGo,1\nGo,many\n")
    assert "does not fit Account" in project.refusal("run", "app.py", "--file", "bad.csv")
    assert model.requests == []

    project.worker()
    input, client = {"message": "Go", "context": {"seats": 1}}, project.client
    bad, good = (client.items.create("desk", each)["id"] for each in ({**input, "context": {}}, input))
    assert "seats: Field required" in project.wait_until(bad, status="failed")["error"]
    assert project.wait_until(good, status="completed")["output"] == "Account 2" and len(model.requests) == 2
    started = ["workflow", "execute", "--type", "desk", "--task-queue", project.queue]
    assert "Account 2" in project.temporal.cli(*started, "--input", json.dumps(input)).stdout
