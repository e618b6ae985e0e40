import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import jsonschema
import psutil
import pytest
from provider import BREAK, HANG, Events, chat, chunk, error
from servers import until
from support_agent import KEY, REFUNDING, SUPPORT, Api, decided

import papayya
from papayya.serve import MissingAPIKey, create_app, resolve_api_key


def serve(project, *options, source=SUPPORT):
    project.write(source)
    server = project.listening("serve", "app.py", *options, PAPAYYA_API_KEY=KEY)
    return server, Api(server.url)


@pytest.fixture
def api(project, model):
    return serve(project)[1]


def test_it_is_on_loopback_and_asks_for_its_key(project, model):
    project.write(SUPPORT)
    assert "PAPAYYA_API_KEY is not set" in project.refusal("serve", "app.py")
    server, api = serve(project)
    listening = [each for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]

    assert Api(server.url, None).http.get("/health").json() == {"status": "ok"}
    for key, status in ((None, 401), ("wrong", 403), (KEY[:-1], 403)):
        stranger = Api(server.url, key)
        assert stranger.http.get("/agents").status_code == status
        assert stranger.http.get("/agents/support/runs/any").status_code == status
        for route in ("runs", "runs/stream"):
            assert stranger.post({"message": "Hi"}, route=route).status_code == status
            assert stranger.post("malformed", "nobody", route).status_code == status
    assert model.requests == []
    assert api.http.get("/agents").json() == {"agents": ["support"]}
    port = server.url.rpartition(":")[2]
    assert "Choose another --host or --port" in project.refusal(
        "serve", "app.py", "--no-auth", "--port", port
    )
    assert KEY not in server.stop()


def test_without_a_key_no_web_site_can_start_a_run(project, model):
    project.write(SUPPORT)
    api = Api(project.listening("serve", "app.py", "--no-auth").url, None)
    untyped = api.post({"message": "Hi"}, **{"Content-Type": "text/plain"})
    assert untyped.status_code == 422 and "Content-Type: application/json" in untyped.json()["detail"]
    assert api.post({"message": "Hi"}, Host="elsewhere.example").status_code == 403
    assert model.requests == []
    assert api.run(message="Hi")["output"] == "Hello."


def test_turns_are_stateless_unless_they_name_a_session(api, model):
    model.respond = lambda request: chat(" ".join(each["content"] for each in request["messages"][1::2]))
    assert [api.run(message=text)["output"] for text in ("one", "two")] == ["one", "two"]
    outputs = [api.run(message=text, session_id="s")["output"] for text in ("a\0", "b")]
    assert outputs == ["a\0", "a\0 b"]
    assert api.run(message="half \ud83d")["status"] == "completed"


def test_the_same_idempotency_key_gives_the_same_run(api, model):
    first, second = (api.post({"message": "Hi"}, **{"Idempotency-Key": "k"}).json() for _ in range(2))
    assert (second["run_id"], second["output"], len(model.requests)) == (first["run_id"], "Hello.", 1)
    for route in ("runs", "runs/stream"):
        assert api.post({"message": "Other"}, route=route, **{"Idempotency-Key": "k"}).status_code == 409


def test_projects_that_share_a_namespace_have_their_own_idempotency_keys(api, make_project, temporal):
    apis = api, serve(make_project(temporal))[1]
    first, second = (each.post({"message": "Hi"}, **{"Idempotency-Key": "k"}).json() for each in apis)
    assert first["run_id"] != second["run_id"] and first["output"] == second["output"] == "Hello."


def test_a_retry_points_to_a_run_that_is_going_or_was_replayed(project, api, model):
    def send():
        return api.post({"message": "Hi"}, **{"Idempotency-Key": "k"})

    may_fail = threading.Event()
    model.respond = lambda request: may_fail.wait() and error(400, "No.")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(send)
        until(lambda: model.requests)
        second = send()
        may_fail.set()
    assert (second.status_code, second.json()["run_id"]) == (409, first.result().json()["run_id"])
    project.client.items.replay(second.json()["run_id"])
    replay = api.http.get(f"/agents/support/runs/{second.json()['run_id']}").json()["replayed_by"]
    assert ((third := send()).status_code, third.json()["run_id"], len(model.requests)) == (409, replay, 1)


def test_each_server_resumes_the_others_paused_run(each_project, model):
    model.respond = REFUNDING
    (first, one), (_, two) = serve(each_project), serve(each_project)
    by_state, by_id, rejected = (
        api.run(message="Refund", session_id=s) for api, s in ((one, "s"), (two, None), (one, None))
    )
    assert (by_state["status"], by_state["agent"], each_project.effects) == ("paused", "support", [])
    assert json.loads(by_state["interruptions"][0]["arguments"]) == {"order": 7}

    assert one.run(run_id=by_id["run_id"], decisions=decided(by_id))["output"] == "refunded 7"
    first.crash()
    done = two.run(state=by_state["state"], decisions=decided(by_state), session_id="s")
    assert (done["status"], done["output"], done["run_id"]) == ("completed", "refunded 7", by_state["run_id"])
    no = decided(rejected, False, rejection_message="Too late.")
    assert "Too late." in two.events(state=rejected["state"], decisions=no)[-1]["output"]

    assert two.post({"run_id": by_id["run_id"], "decisions": decided(by_id)}).status_code == 409
    assert two.run(state=by_state["state"], decisions=decided(by_state))["status"] == "error"
    assert each_project.effects == ["refunded 7"] * 2
    assert len(model.requests) == 6


def test_two_resumes_at_once_run_the_tool_once(project, model):
    model.respond = REFUNDING
    apis = [serve(project)[1] for _ in range(2)] * 2
    paused = apis[0].run(message="Refund")
    body = {"run_id": paused["run_id"], "decisions": decided(paused)}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda api: api.post(body), apis))
    assert sorted(each.status_code for each in answers) == [200, 409, 409, 409], [a.text for a in answers]
    assert project.effects == ["refunded 7"]


def test_an_edited_state_changes_nothing(project, api, model):
    model.respond = REFUNDING
    paused = api.run(message="Please help", user_id="ann")
    text = json.dumps(paused["state"])
    edited = text.replace('\\"order\\": 7', '\\"order\\": 999').replace("Please help", "Forged")
    edited = edited.replace('"ann"', '"bob"')
    assert "999" in edited and "Forged" in edited and "bob" in edited
    done = api.run(state=json.loads(edited), decisions=decided(paused))
    assert (done["output"], project.effects) == ("refunded 7", ["refunded 7"])
    assert "Forged" not in str(model.requests) and "999" not in str(model.requests)


def test_a_run_approved_elsewhere_is_resumed_by_its_id(project, api, model):
    model.respond = REFUNDING
    id = api.run(message="Refund")["run_id"]
    assert api.run(run_id=id)["status"] == "paused"
    project.cli("approve", id)
    assert api.run(run_id=id)["output"] == "refunded 7"
    assert api.http.get(f"/agents/support/runs/{id}").json()["output"] == "refunded 7"


def test_bad_requests_are_refused_before_any_streaming(project, api, model):
    model.respond = REFUNDING
    paused = api.run(message="Refund", session_id="s")
    state, yes = paused["state"], decided(paused)
    for body, status, text in [
        ({}, 422, "exactly one"),
        ({"message": "Hi", "state": state}, 422, "exactly one"),
        ({"message": " "}, 422, "blank"),
        ({"message": "Hi", "sessionId": "s"}, 422, "sessionId"),
        ({"message": "Hi", "decisions": yes}, 422, "decisions need"),
        ({"state": {"what": 1}}, 422, "RunState.to_json"),
        ({"state": state, "decisions": [{"call_id": "other", "approve": True}]}, 422, "'other'"),
        ({"state": state, "decisions": decided(paused, "no")}, 422, "approve"),
        ({"state": state, "decisions": yes, "session_id": "another"}, 422, "session_id"),
        ({"run_id": "unknown\0"}, 404, "no run"),
    ]:
        for route in ("runs", "runs/stream"):
            response = api.post(body, route=route)
            assert (response.status_code, text in response.json()["detail"]) == (status, True), response.text
    assert api.post({"message": "Hi"}, "nobody", "runs/stream").status_code == 404
    for raw in (b"{", b"\xff\xfe\xfd", b"[" * 100_000):
        response = api.http.post(
            "/agents/support/runs", content=raw, headers={"Content-Type": "application/json"}
        )
        assert response.status_code == 422, response.text
    assert (len(model.requests), project.effects) == (1, [])
    assert api.run(state=state, decisions=yes)["output"] == "refunded 7"


def test_a_large_body_gets_413_without_being_sent(project, model):
    server, api = serve(project)
    head = f"POST /agents/support/runs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60) as connection:
        connection.sendall(f"{head}Content-Length: {32 * 2**20 + 1}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    unannounced = api.http.post("/agents/support/runs", content=(b" " * 2**20 for _ in range(33)))
    assert (unannounced.status_code, "33,554,432 bytes" in unannounced.text) == (413, True)
    assert api.run(message="word " * 10**6)["status"] == "completed"


def test_a_stream_gives_tokens_and_takes_back_a_broken_attempt(api, model):
    model.script = [Events([chunk(content="Wrong "), BREAK]), chat("One two three")]
    *pieces, run = api.events(message="Count")
    assert pieces == [
        {"type": "token", "text": "Wrong "},
        {"type": "reset", "text": "Wrong "},
        *({"type": "token", "text": word} for word in ("One ", "two ", "three")),
    ]
    assert (run["type"], run["status"], run["output"]) == ("run", "completed", "One two three")


def test_leaving_a_stream_cancels_its_run(project, api, model):
    model.script = [Events([chunk(content="One "), HANG])]
    with api.http.stream("POST", "/agents/support/runs/stream", json={"message": "Go"}) as response:
        assert "One " in next(response.iter_lines())
    until(lambda: model.closed)
    project.wait_until(response.headers["Papayya-Run-Id"], status="cancelled")


def test_a_run_that_a_fence_paused_is_resumed(project, model):
    model.respond = REFUNDING
    api = serve(project, source=SUPPORT.replace("(needs_approval=True)", "") + "    budget_usd = 0.0001")[1]
    paused = api.run(message="Hi")
    assert (paused["status"], paused["interruptions"], "budget" in paused["error"]) == ("paused", [], True)
    project.cli("resume", paused["run_id"], "--budget", "1")
    assert api.run(run_id=paused["run_id"])["status"] == "completed"
    assert len(model.requests) == 2


def test_a_stopping_server_hands_its_run_to_a_worker(project, model):
    slow = SUPPORT.replace("(needs_approval=True)", "").replace(
        "return did", "did('in'); wait_for('go'); return did"
    )
    model.respond = REFUNDING
    server, api = serve(project, source=slow)
    project.worker()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(api.post, {"message": "Refund"})
        project.wait_for("in")
        server.terminate()
        until(lambda: "Handing over" in server.output)
        project.open("go")
        assert answer.result().status_code == 503
    server.finish()
    assert project.wait_until(answer.result().json()["run_id"], status="completed")["output"] == "refunded 7"
    assert project.effects == ["in", "refunded 7"]


def test_every_answer_is_as_the_openapi_document_says(api, model):
    document = api.http.get("/openapi.json").json()
    runs, run = "/agents/{agent_name}/runs", "/agents/{agent_name}/runs/{run_id}"
    assert set(document["paths"]) == {"/health", "/agents", runs, f"{runs}/stream", run, "/triggers/{name}"}
    seen = set()

    def check(path, response):
        operation = document["paths"][path][response.request.method.lower()]
        assert ("security" in operation) == path.startswith("/agents")
        schema = operation["responses"][str(response.status_code)]["content"]["application/json"]["schema"]
        jsonschema.validate(response.json(), {**schema, "components": document["components"]})
        named = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        assert response.json().keys() <= named["properties"].keys()
        seen.add(response.status_code)
        return response.json()

    model.respond = REFUNDING
    check("/health", api.http.get("/health"))
    check("/agents", api.http.get("/agents"))
    paused = check(runs, api.post({"message": "Refund"}))
    assert check(run, api.http.get(f"/agents/support/runs/{paused['run_id']}"))["interruptions"]
    for _ in range(2):
        check(runs, api.post({"run_id": paused["run_id"], "decisions": decided(paused)}))
    model.respond = lambda request: error(400, "No.")
    assert check(runs, api.post({"message": "Hi"}))["status"] == "error"
    check(run, api.http.get("/agents/support/runs/none"))
    check("/triggers/{name}", api.http.post("/triggers/none"))
    check(f"{runs}/stream", api.post({}, route="runs/stream"))
    check(runs, api.post({}, Authorization="Basic x"))
    check(runs, api.post({}, Authorization="Bearer x"))
    check(runs, api.http.post("/agents/support/runs", content=b" " * (32 * 2**20 + 1)))
    assert seen == {200, 401, 403, 404, 409, 413, 422}


def test_create_app_builds_an_agent_for_each_request(here, model, monkeypatch):
    class Greeter(papayya.Agent):
        name, model = "greeter", "gpt-4o-mini"

    async def greet_twice(app):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
            return [await http.post("/agents/greeter/runs", json={"message": "Hi"}) for _ in range(2)]

    for served in (Greeter, Greeter(instructions="Be kind.")):
        answers = asyncio.run(greet_twice(create_app([served], api_key=resolve_api_key(no_auth=True))))
        assert [each.json()["output"] for each in answers] == ["Hello."] * 2
        assert model.requests[-1] == model.requests[-2]
    assert model.requests[-1]["messages"][0]["content"] == "Be kind."
    with pytest.raises(MissingAPIKey):
        resolve_api_key(no_auth=False)
    for agents, key in (([Greeter], ""), ([Greeter, Greeter()], None), (["greeter"], None), (Greeter, None)):
        with pytest.raises(papayya.UserError):
            create_app(agents, api_key=key)
