"""The routes of `papayya serve`. A test that takes `api` shares its server with others."""

import collections
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
from databases import postgres_project
from provider import BREAK, HANG, Events, chat, chunk, error
from servers import until
from support_agent import KEY, REFUNDING, SUPPORT, Api, decided

SHORT_GRACE = """
from papayya.serve._http import listener
listener.GRACE_SECONDS = 0.2
"""


def serve(project, *options, source=SUPPORT):
    project.write(source)
    server = project.listening("serve", "app.py", *options, PAPAYYA_API_KEY=KEY)
    return server, Api(server.url)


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


def test_turns_are_stateless_unless_they_name_a_session(api, served_model):
    served_model.respond = lambda request: chat(
        " ".join(each["content"] for each in request["messages"][1::2])
    )
    assert [api.run(message=text)["output"] for text in ("one", "two")] == ["one", "two"]
    outputs = [api.run(message=text, session_id="s")["output"] for text in ("a\0", "b")]
    assert outputs == ["a\0", "a\0 b"]
    assert api.run(message="half \ud83d")["status"] == "completed"


def test_the_same_idempotency_key_gives_the_same_run(api, served_model):
    first, second = (api.post({"message": "Hi"}, **{"Idempotency-Key": "k"}).json() for _ in range(2))
    assert (second["run_id"], second["output"], len(served_model.requests)) == (first["run_id"], "Hello.", 1)
    for route in ("runs", "runs/stream"):
        assert api.post({"message": "Other"}, route=route, **{"Idempotency-Key": "k"}).status_code == 409


def test_projects_that_share_a_namespace_have_their_own_idempotency_keys(api, project, model):
    apis = api, serve(project)[1]
    first, second = (each.post({"message": "Hi"}, **{"Idempotency-Key": "shared"}).json() for each in apis)
    assert first["run_id"] != second["run_id"] and first["output"] == second["output"] == "Hello."


def test_a_retry_points_to_a_run_that_is_going_or_was_replayed(served, api, served_model):
    def send():
        return api.post({"message": "Hi"}, **{"Idempotency-Key": "retried"})

    may_fail = threading.Event()
    served_model.respond = lambda request: may_fail.wait() and error(400, "No.")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(send)
        until(lambda: served_model.requests)
        second = send()
        may_fail.set()
    assert (second.status_code, second.json()["run_id"]) == (409, first.result().json()["run_id"])
    served.client.items.replay(second.json()["run_id"])
    replay = api.http.get(f"/agents/support/runs/{second.json()['run_id']}").json()["replayed_by"]
    assert ((third := send()).status_code, third.json()["run_id"], len(served_model.requests)) == (
        409,
        replay,
        1,
    )


@postgres_project
def test_each_server_resumes_the_others_paused_run(each_project, model):
    model.respond = REFUNDING
    each_project.settings.update(PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2")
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


def test_two_resumes_at_once_run_the_tool_once(served, api, served_model):
    served_model.respond = REFUNDING
    other = served.listening("serve", "app.py", PAPAYYA_API_KEY=KEY)
    apis = [api, Api(other.url)] * 2
    paused = apis[0].run(message="Refund")
    body = {"run_id": paused["run_id"], "decisions": decided(paused)}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda api: api.post(body), apis))
    other.crash()
    assert sorted(each.status_code for each in answers) == [200, 409, 409, 409], [a.text for a in answers]
    assert served.effects == ["refunded 7"]


def test_an_edited_state_changes_nothing(served, api, served_model):
    served_model.respond = REFUNDING
    paused = api.run(message="Please help", user_id="ann")
    text = json.dumps(paused["state"])
    edited = text.replace('\\"order\\": 7', '\\"order\\": 999').replace("Please help", "Forged")
    edited = edited.replace('"ann"', '"bob"')
    assert "999" in edited and "Forged" in edited and "bob" in edited
    done = api.run(state=json.loads(edited), decisions=decided(paused))
    assert (done["output"], served.effects) == ("refunded 7", ["refunded 7"])
    assert "Forged" not in str(served_model.requests) and "999" not in str(served_model.requests)


def test_a_run_approved_elsewhere_is_resumed_by_its_id(served, api, served_model):
    served_model.respond = REFUNDING
    id = api.run(message="Refund")["run_id"]
    assert api.run(run_id=id)["status"] == "paused"
    served.cli("approve", id)
    assert api.run(run_id=id)["output"] == "refunded 7"
    assert api.http.get(f"/agents/support/runs/{id}").json()["output"] == "refunded 7"


def test_bad_requests_are_refused_before_any_streaming(served, api, served_model):
    served_model.respond = REFUNDING
    paused = api.run(message="Refund", session_id="refusals")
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
    assert (len(served_model.requests), served.effects) == (1, [])
    assert api.run(state=state, decisions=yes)["output"] == "refunded 7"


def test_a_large_body_gets_413_without_being_sent(api):
    head = f"POST /agents/support/runs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), 60) as connection:
        connection.sendall(f"{head}Content-Length: {32 * 2**20 + 1}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    unannounced = api.http.post("/agents/support/runs", content=(b" " * 2**20 for _ in range(33)))
    assert (unannounced.status_code, "33,554,432 bytes" in unannounced.text) == (413, True)
    assert api.run(message="word " * 10**6)["status"] == "completed"


def test_a_stream_gives_tokens_and_takes_back_a_broken_attempt(api, served_model):
    served_model.script = [Events([chunk(content="Wrong "), BREAK]), chat("One two three")]
    *pieces, run = api.events(message="Count")
    assert pieces == [
        {"type": "token", "text": "Wrong "},
        {"type": "reset", "text": "Wrong "},
        *({"type": "token", "text": word} for word in ("One ", "two ", "three")),
    ]
    assert (run["type"], run["status"], run["output"]) == ("run", "completed", "One two three")


def test_leaving_a_stream_cancels_its_run(served, api, served_model):
    served_model.script = [Events([chunk(content="One "), HANG])]
    with api.http.stream("POST", "/agents/support/runs/stream", json={"message": "Go"}) as response:
        assert "One " in next(response.iter_lines())
    until(lambda: served_model.closed)
    served.wait_until(response.headers["Papayya-Run-Id"], status="cancelled")


def test_streams_that_are_closed_at_once_are_all_cancelled(served, api, served_model):
    client = served.client
    earlier = {item["id"] for item in client.items.list()}

    def leave(**headers):
        with api.http.stream("POST", "/agents/support/runs/stream", json={"message": "Go"}, headers=headers):
            pass

    def statuses():
        found = collections.Counter(
            item["status"] for item in client.items.list() if item["id"] not in earlier
        )
        return "running" not in found and len(found) > 1 and found

    served_model.script = [chat("Kept."), Events([chunk(content="One "), HANG])]
    key = {"Idempotency-Key": "once"}
    assert api.post({"message": "Go"}, **key).json()["output"] == "Kept."
    leave(**key)
    for _ in range(30):
        leave()

    found = until(statuses)
    assert found.keys() == {"cancelled", "completed"} and found["completed"] == 1
    assert api.post({"message": "Go"}, **key).json()["output"] == "Kept."


def test_a_run_that_a_fence_paused_is_resumed(served, api, served_model):
    served_model.respond = REFUNDING
    paused = api.post({"message": "Hi"}, "frugal").json()
    assert (paused["status"], paused["interruptions"], "budget" in paused["error"]) == ("paused", [], True)
    served.cli("resume", paused["run_id"], "--budget", "1")
    assert api.post({"run_id": paused["run_id"]}, "frugal").json()["status"] == "completed"
    assert len(served_model.requests) == 2


def test_a_stopping_server_hands_its_run_to_a_worker(project, model):
    slow = SUPPORT.replace("(needs_approval=True)", "").replace(
        "return did", "did('in'); wait_for('go'); return did"
    )
    model.respond = REFUNDING
    server, api = serve(project, source=slow + SHORT_GRACE)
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


def test_every_answer_is_as_the_openapi_document_says(api, served_model):
    document = api.http.get("/openapi.json").json()
    runs, run = "/agents/{agent_name}/runs", "/agents/{agent_name}/runs/{run_id}"
    of_runs = {runs, f"{runs}/stream", run, f"{run}/events", f"{run}/cancel"}
    assert set(document["paths"]) == {"/health", "/agents", "/triggers/{name}", *of_runs}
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

    served_model.respond = REFUNDING
    check("/health", api.http.get("/health"))
    check("/agents", api.http.get("/agents"))
    paused = check(runs, api.post({"message": "Refund"}))
    assert check(run, api.http.get(f"/agents/support/runs/{paused['run_id']}"))["interruptions"]
    for _ in range(2):
        check(runs, api.post({"run_id": paused["run_id"], "decisions": decided(paused)}))
    served_model.respond = lambda request: error(400, "No.")
    assert check(runs, api.post({"message": "Hi"}))["status"] == "error"
    id = check(runs, api.post({"message": "Hi", "background": True}))["run_id"]
    check(f"{run}/events", api.post({"name": "go"}, route=f"runs/{id}/events"))
    check(f"{run}/cancel", api.post({}, route=f"runs/{id}/cancel"))
    check(run, api.http.get("/agents/support/runs/none"))
    check("/triggers/{name}", api.http.post("/triggers/none"))
    check(f"{runs}/stream", api.post({}, route="runs/stream"))
    check(runs, api.post({}, Authorization="Basic x"))
    check(runs, api.post({}, Authorization="Bearer x"))
    check(runs, api.http.post("/agents/support/runs", content=b" " * (32 * 2**20 + 1)))
    assert seen == {200, 202, 401, 403, 404, 409, 413, 422}
