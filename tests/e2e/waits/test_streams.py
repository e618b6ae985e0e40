"""Background runs, and the streams that other processes read."""

import itertools
import json
import sqlite3
import threading
from pathlib import Path

import pytest
from billing_provider import Say
from databases import on_one_database
from playwright.sync_api import expect
from servers import free_port, until
from support_agent import KEY, Api
from waiting_app import APP, until_parked

import papayya

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def api(fleet):
    """The fleet's server, which is started once."""
    server = next((each for each in fleet.processes if "serve" in each.arguments), None)
    return Api((server or fleet.listening("serve", "app.py", PAPAYYA_API_KEY=KEY)).url)


def submit(api, **body):
    response = api.post({"background": True, **body}, "helper")
    assert response.status_code == 202, response.text
    return response.json()["run_id"]


def follow(api, id, **headers):
    """Each event, whose id must be that of its `id:` line. `[DONE]` must come last."""
    with api.http.stream("GET", f"/agents/helper/runs/{id}/events", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        given_id = None
        for line in response.iter_lines():
            if line == "data: [DONE]":
                return
            if line.startswith("id: "):
                given_id = int(line[4:])
            elif line.startswith("data: "):
                event = json.loads(line[6:])
                assert event.get("id") == given_id
                given_id = None
                yield event
    pytest.fail("The stream ended without [DONE].")


def text_of(events):
    text = ""
    for event in events:
        if event["type"] == "token":
            text += event["text"]
        elif event["type"] == "reset":
            assert text.endswith(event["text"])
            text = text.removesuffix(event["text"])
    return text


@pytest.mark.any_database
def test_a_rejection_holds_beside_an_approval_for_always(fleet, fleet_model, api, items):
    calls = [("refund", {"order": order}) for order in (1, 2)]
    fleet_model.brain = lambda turn: " | ".join(turn.results) or Say(calls=calls)
    id = submit(api, message="Refund both")
    asked = (event["call_id"] for event in follow(api, id) if event["type"] == "approval")
    always, never = itertools.islice(asked, 2)

    decisions = [{"call_id": always, "approve": True, "always": True}, {"call_id": never, "approve": False}]
    submit(api, run_id=id, decisions=decisions)

    assert items.wait(id)["output"].count("refunded") == 1


def test_a_background_run_is_followed_decided_and_answered_over_http(fleet, fleet_model, api):
    turns = [
        Say(calls=[("whose", {})]),
        Say(calls=[("refund", {"order": 7})]),
        Say(calls=[("ask_user", {"question": "Anything else?"})]),
    ]
    fleet_model.brain = lambda turn: [*turns, Say("Secret words. " + " | ".join(turn.results))][
        len(turn.results)
    ]
    id, events = submit(api, message="Refund it", context={"amount": 20}), []
    for event in follow(api, id):
        events.append(event)
        if event["type"] == "approval":
            assert submit(api, run_id=id, decisions=[{"call_id": event["call_id"], "approve": True}]) == id
        elif event["type"] == "question":
            answer = {"question_id": event["question_id"], "data": 5}
            assert api.post(answer, "helper", f"runs/{id}/events").status_code == 422
            assert api.post({**answer, "data": "no"}, "helper", f"runs/{id}/events").json()["delivered"]

    assert [kind for kind, _ in itertools.groupby(each["type"] for each in events)] == [
        *("tool_call", "tool_result", "tool_call", "approval", "approval_closed", "tool_result"),
        *("tool_call", "question", "question_closed", "tool_result", "token", "run"),
    ]
    run = events[-1]
    assert text_of(events) == run["output"] == "Secret words. Payment 20 | refunded 7 | no"
    assert (run["status"], run["usage"]["requests"], run["last_agent"]) == ("completed", 4, "helper")
    assert list(follow(api, id, **{"Last-Event-ID": "4"})) == events[4:]
    assert list(fleet.client.items.events(id, after=4)) == events[4:]
    fleet_model.brain = lambda turn: Say("Hello.")
    assert run.keys() - {"type"} == api.post({"message": "Hi"}, "helper").json().keys()


def test_closing_the_stream_cancels_nothing_and_the_cancel_route_does(fleet, fleet_model, api):
    gate = threading.Event()
    fleet_model.brain = lambda turn: Say("One two three four.", gate=gate)
    kept, cancelled = submit(api, message="Count"), submit(api, message="Count")
    for id in (kept, cancelled):
        assert "One two three four.".startswith(next(follow(api, id))["text"])
    assert api.post({}, "helper", f"runs/{cancelled}/cancel").json()["status"] == "cancelled"
    *_, ending = follow(api, cancelled)
    gate.set()

    assert (ending["status"], ending["error"]) == ("error", "cancelled by an operator")
    assert text_of(follow(api, kept)) == "One two three four."
    assert api.post({}, "helper", f"runs/{kept}/cancel").status_code == 409
    assert "token" not in fleet.history(kept).replace("tokens", "")


@pytest.mark.any_database
def test_requests_that_cannot_work_are_refused_at_once(fleet_model, api, tag):
    def status(body, route="runs", agent="helper", **headers):
        return api.post(body, agent, route, **headers).status_code

    background, key = {"message": "Hi", "background": True}, {"Idempotency-Key": tag}
    ids = {api.post(background, "helper", **key).json()["run_id"] for _ in range(2)}

    assert len(ids) == 1 and status({**background, "context": {"amount": 1}}, **key) == 409
    assert (
        status({**background, "context": {"amount": "lots"}})
        == status({"message": "Hi", "context": 7})
        == 422
    )
    assert status(background, "runs/stream") == status({**background, "message": " "}) == 422
    assert status({"name": "go"}, f"runs/{min(ids)}/events", "collect") == 404
    assert api.http.get(f"/agents/helper/runs/{min(ids)}/events?after=-1").status_code == 422
    assert (
        api.http.get(f"/agents/helper/runs/{min(ids)}/events", headers={"Authorization": ""}).status_code
        == 401
    )
    assert text_of(follow(api, min(ids))) == "HI"


@pytest.mark.any_database
def test_a_request_that_waits_for_its_run_carries_a_context_too(fleet_model, api):
    fleet_model.brain = lambda turn: Say(turn.results[0]) if turn.results else Say(calls=[("whose", {})])

    assert api.post({"message": "Hi", "context": {"amount": 3}}, "helper").json()["output"] == "Payment 3"


@pytest.mark.any_database
def test_a_functions_item_takes_events_over_http(fleet, items, api, tag):
    id = items.create("collect", {"tag": tag})["id"]
    until_parked(fleet, id, "waiting for event")

    assert api.http.get(f"/agents/collect/runs/{id}").json()["waits"][0]["name"] == "go"
    assert api.post({"name": "go", "data": [1]}, "collect", f"runs/{id}/events").json()["delivered"]
    assert items.wait(id)["output"] == [[1]]


@pytest.mark.parametrize(("agent", "options"), [("streams", {}), ("helper", {"stream": True})])
def test_tokens_come_while_the_reply_is_unfinished_and_a_broken_one_is_taken_back(
    fleet_model, items, agent, options
):
    gate, replies = threading.Event(), iter(["Wrong start of a reply.", "Right reply, all of it."])
    fleet_model.brain = lambda turn: Say(text := next(replies), breaks="Wrong" in text, gate=gate)
    events = []
    for event in items.events(items.create(agent, "Write", **options)["id"]):
        events.append(event)
        if text_of(events).startswith("Right"):
            gate.set()

    assert text_of(events) == events[-1]["output"] == "Right reply, all of it."
    assert "reset" in [each["type"] for each in events]


@pytest.mark.any_database
def test_without_stream_the_model_is_asked_as_before_and_the_reply_comes_whole(fleet_model, items):
    token, run = items.events(items.create("helper", "Hello there")["id"])

    assert token["text"] == run["output"] == "HELLO THERE" and not fleet_model.answered[0].body.get("stream")
    with pytest.raises(papayya.PapayyaAPIError, match="after must be"):
        next(items.events(run["run_id"], after=-1))


def test_a_stream_is_deleted_a_day_after_its_end_and_does_not_keep_a_server_up(project, billing):
    project.write(APP)
    worker, items = project.worker(), project.client.items
    old, recent = (items.wait(items.create("helper", "Hi")["id"])["id"] for _ in range(2))
    worker.terminate()
    with sqlite3.connect(project.folder / ".papayya" / "papayya.db") as db:
        db.execute("UPDATE papayya_stream_events SET created_at = '2020'")
        db.execute("UPDATE papayya_items SET updated_at = '2020' WHERE id = ?", [old])
    worker.finish()
    server = project.listening("serve", "app.py", PAPAYYA_API_KEY=KEY)
    queued = submit(api := Api(server.url), message="Hi")
    with api.http.stream("GET", f"/agents/helper/runs/{queued}/events") as response:
        server.terminate()
        assert "[DONE]" not in response.read().decode()
    server.finish()
    project.worker()

    [run] = until(lambda: len(events := list(items.events(old))) == 1 and events)
    assert run["output"] == text_of(items.events(recent)) == "Hello."


@pytest.mark.usefixtures("short_timeouts")
@on_one_database("postgres")
def test_a_page_that_is_reloaded_ends_with_exactly_the_final_text_although_its_worker_was_killed(
    each_project, billing, page
):
    first, second = threading.Event(), threading.Event()
    final = "Your <b>refund</b> of $240 is on its way, and will arrive within three days."
    replies = iter(
        [
            Say(calls=[("refund", {"order": 1042, "dollars": 240})]),
            Say("These words will be lost with their worker, and never finished.", gate=first),
            Say(final, gate=second),
        ]
    )
    billing.brain, project, port = lambda turn: next(replies), each_project, free_port()
    work = lambda: project.start("-m", "papayya", "worker", EXAMPLES / "refunds.py")  # noqa: E731
    doomed, project.cold = work(), True
    server, project.cold = project.start(EXAMPLES / "chat.py", PORT=str(port)), False
    until(lambda: "Uvicorn running" in server.output)
    page.goto(f"http://127.0.0.1:{port}")
    page.get_by_role("button", name="Send").click()
    page.get_by_role("button", name="Approve").click()
    reply = page.locator(".reply")
    expect(reply).to_contain_text("These")
    page.reload()
    expect(reply).to_contain_text("These")
    work()
    doomed.crash()
    expect(reply).to_contain_text("Your")
    page.reload()
    expect(reply).to_contain_text("Your")
    assert reply.inner_text() != final
    second.set()

    expect(page.locator("section")).to_have_attribute("data-status", "completed")
    assert reply.all_inner_texts() == [final]
    page.reload()
    expect(page.locator("section")).to_have_attribute("data-status", "completed")
    assert reply.all_inner_texts() == [final] and "It was approved." in page.inner_text("main")
