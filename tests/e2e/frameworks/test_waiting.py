"""Other frameworks' tools park their item for a question or an approval."""

from pathlib import Path

import frameworks
import pytest
from billing_provider import Say
from waiting_app import until_parked

LIBRARIES = ["pydantic_ai", "openai_agents", "langgraph"]


def test_their_tools_ask_questions_and_wait_for_approval_without_a_slot(project, billing):
    turns = [Say(calls=[("ask_user", {"question": "Which order?"})]), Say(calls=[("refund", {"order": 7})])]
    billing.brain = lambda turn: [*turns, Say(" | ".join(turn.results))][len(turn.results)]
    items, app = project.client.items, Path(__file__).with_name("waiting.py")
    ids = [items.create(library, f"Help me, {library}")["id"] for library in LIBRARIES]
    with frameworks.start(project, "-m", "papayya", "worker", app, **billing.env) as worker:
        try:
            for id in ids:
                assert until_parked(project, id, "Which order?")["status"] == "paused"
                items.answer(id, "seven")
            for id in ids:
                [call] = until_parked(project, id, "approval of refund")["interruptions"]
                items.approve(id, call["call_id"], arguments={"order": 8})
            records = [items.wait(id) for id in ids]
        finally:
            worker.kill()
            errors = worker.communicate()[1]

    assert [(each["output"], each["outcome"]) for each in records] == [("seven | refunded 8", "ok")] * 3
    assert sum(each["cost_usd"] for each in records) == pytest.approx(billing.bill, abs=1e-8)
    assert len(billing.answered) == 9 and "Traceback" not in errors
