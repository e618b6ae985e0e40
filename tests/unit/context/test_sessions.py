"""What enters a session."""

import asyncio
import json
import uuid

import pytest
from provider import calls, echo, play

from papayya import Agent, db, guardrail, tool
from papayya.testing import ScriptedModel, offline


class Talker(Agent):
    name, model = "talker", "gpt-4o-mini"


@pytest.fixture
def id():
    return f"session-{uuid.uuid4().hex}"


def texts(session):
    return [item["content"] for item in asyncio.run(session.get_items())]


@pytest.mark.parametrize("side", ["input", "output", "tool", "delegate"])
@offline()
def test_text_that_a_guardrail_blocked_never_enters_a_session(model, id, side):
    check = guardrail(lambda value: "secret" in str(value))

    class Inner(Agent):
        name, model, guardrails = "inner", "gpt-4o-mini", [check.input]

    leak = tool(lambda: "a secret", name_override="leak", guardrails=[check.output])
    script = {"tool": [calls("leak"), echo], "delegate": [calls(("inner", {"input": "a secret"})), "Fine."]}
    model.respond = play(*script.get(side, ["a secret"]))
    agent = Talker(guardrails=[check], tools=[leak], subagents=[Inner.delegate])
    run = agent.run_sync("a secret" if side == "input" else "Hi", session=id)

    saved = asyncio.run(db.session(id).get_items())
    assert "secret" not in json.dumps(saved)
    assert (run.status, len(saved)) == (("completed", 4) if side == "delegate" else ("error", 0))


def test_offline_keeps_sessions_for_the_block_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        with offline(ScriptedModel("One.", "Two.")):
            for message in "ab":
                Talker().run_sync(message, session="s")
            assert texts(db.session("s")) == ["a", "One.", "b", "Two."]
    assert list(tmp_path.iterdir()) == []
