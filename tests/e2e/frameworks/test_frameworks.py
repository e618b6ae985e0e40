"""The manual's examples of other frameworks, unchanged, against a provider that keeps its own bill."""

import collections
import json
import threading
from pathlib import Path

import frameworks
import pytest
from billing_provider import Refuse, Say
from manual import save_files
from servers import until

SCENARIO = Path(__file__).with_name("scenario.py")
CALLS = 5
DOLLARS_A_CALL = 0.08
OTHERS = [
    pytest.param(name, marks=pytest.mark.soak_only)
    for name in ("langgraph", "openai_agents", "instructor", "litellm")
]
each_library = pytest.mark.parametrize("library", ["pydantic_ai", *OTHERS])


def answer(library, turn, tokens):
    if turn.tools and len(turn.results) < CALLS - 1:
        return Say(calls=[("find_order", {"order": len(turn.results)})], tokens=tokens)
    return Say('{"order": 7}' if library == "instructor" else "Order 7.", tokens=tokens)


@each_library
def test_killed_in_mid_run_it_repeats_no_finished_call_and_parks_under_its_budget(project, billing, library):
    save_files("docs/frameworks.md", project.folder)
    asked, killed = collections.Counter(), threading.Event()

    def brain(turn):
        way = "streamed" if turn.body.get("stream") else "plain"
        asked[way] += 1
        if asked[way] == 3:
            killed.wait(200)
            return Refuse(503)
        return answer(library, turn, 16_000 if turn.model.startswith("claude") else 160_000)

    billing.brain = brain
    with frameworks.start(project, SCENARIO, library, project.id, **billing.env) as first:
        until(
            lambda: list(asked.values()) == [3, 3] or first.poll() is not None,
            "each item's third request",
            200,
        )
        # The steps of a workflow task that is still open would be missing from the history.
        ids = [item["id"] for item in project.client.items.list()]
        until(lambda: all(map(project.pending_activities, ids)) or first.poll() is not None)
        first.kill()
        killed.set()
        assert list(asked.values()) == [3, 3], first.communicate()[1]
    with frameworks.start(project, SCENARIO, library, project.id, **billing.env) as second:
        printed, errors = second.communicate()

    assert second.returncode == 0, errors
    parked = ["budget", pytest.approx(4 * DOLLARS_A_CALL, abs=0.005), "Order 7."]
    assert json.loads(printed.splitlines()[-1]) == [parked, parked]
    assert len({json.dumps(turn.body) for turn in billing.answered}) == len(billing.answered) == 2 * CALLS
    items = project.client.items.list()
    assert [(item["outcome"], item["cost_priced"]) for item in items] == [("ok", True)] * 2
    assert sum(item["cost_usd"] for item in items) == pytest.approx(billing.bill, abs=1e-8)
    for item in items:
        labels = collections.Counter(
            step["label"].partition("#")[0] for step in project.client.items.steps(item["id"])
        )
        assert labels == {
            "llm": CALLS,
            **({} if library in ("instructor", "litellm") else {"find_order": CALLS - 1}),
        }
        assert project.activities(item["id"]).count("llm") >= CALLS


@pytest.mark.soak_only
@each_library
def test_unchanged_it_goes_through_batches_plain_and_streamed(project, billing, library):
    save_files("docs/frameworks.md", project.folder)
    billing.brain = lambda turn: answer(library, turn, 100)
    with frameworks.start(project, SCENARIO, library, project.id, "batch", **billing.env) as process:
        printed, errors = process.communicate()

    assert process.returncode == 0, errors
    assert json.loads(printed.splitlines()[-1]) == ["Order 7."] * 2
    assert len(billing.received) == 2 * CALLS and all(turn.in_batch for turn in billing.received)
    items = project.client.items.list()
    assert [(item["outcome"], item["cost_priced"]) for item in items] == [("ok", True)] * 2
    assert sum(item["cost_usd"] for item in items) == pytest.approx(billing.bill, abs=1e-8)


def test_beside_opentelemetry_and_through_httpx_gemini_and_instructor(make_project, billing):
    billing.brain = lambda turn: "" if "response_format" in turn.body else "Hello."
    with frameworks.start(make_project(), SCENARIO.with_name("neighbours.py"), **billing.env) as process:
        printed, errors = process.communicate()

    assert process.returncode == 0, errors
    found = json.loads(printed)
    labels, costs, retries = zip(*found["steps"], strict=True)
    assert (found["spans"], found["said"], set(retries)) == (2, ["Hello."] * 2, {0})
    assert labels == ("llm", "llm#2", "llm#3", "llm#4", "llm#5", "extract")
    assert costs == pytest.approx([*billing.charges[:3], 0.00055, 0.00055, sum(billing.charges[3:])])


@pytest.mark.soak_only
def test_tools_that_take_a_context_or_speak_to_their_model(make_project, billing):
    def brain(turn):
        if turn.tools and len(turn.results) < 2:
            return Say(calls=[("find_order", {"order": len(turn.results)})])
        return "Done."

    billing.brain = brain
    with frameworks.start(make_project(), SCENARIO.with_name("idioms.py"), **billing.env) as process:
        printed, errors = process.communicate()

    assert process.returncode == 0, errors
    assert json.loads(printed) == {
        "pydantic_ai": {"ran": [0, 1], "outcome": "ok", "warned": False},
        "openai_agents": {"ran": [0, 1], "outcome": "ok", "warned": True},
        "langchain": {"ran": [0, 1], "outcome": "ok", "warned": False},
        "graph_node": {"ran": [2], "outcome": "ok", "warned": False},
    }
    assert len(billing.received) == 3 * 3 + 1
