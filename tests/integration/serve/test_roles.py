"""What each role can do to a real run, by every route of the server and the dashboard."""

import asyncio
import contextlib
import html
import json
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from people import as_, authenticate, decided, shop
from provider import calls, chat, echo, play
from servers import until
from starlette.testclient import TestClient

import papayya
from papayya.dashboard import create_dashboard
from papayya.serve import create_app

RUNS = "/agents/shop/runs"
KEY = {"Authorization": "Bearer the-key"}
APPROVE = [{"call_id": "refund_1", "approve": True}]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def serve(model, paid):
    """Serves the shop with these settings, under both the hook and the key."""
    model.respond = play(calls(("refund", {"order": 7})), echo)
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            TestClient(create_app([shop(paid, **settings)], api_key="the-key", authenticate=authenticate))
        )


def post(http, who, path=RUNS, headers=(), **body):
    return http.post(path, json=body, headers=(KEY if who == "key" else as_(who)) | dict(headers))


def press(who, path, hook=authenticate, **fields):
    http = TestClient(create_dashboard(authenticate=hook), "http://localhost")
    headers = as_(who, **{"Sec-Fetch-Site": "same-origin", "Accept": "application/json"})
    return http.post(path, data=fields, headers=headers)


def page(who, path, hook=authenticate):
    return (
        TestClient(create_dashboard(authenticate=hook), "http://localhost").get(path, headers=as_(who)).text
    )


def test_only_an_approver_approves_and_is_recorded(here, serve, paid):
    http = serve()
    paused = post(http, "uma", message="Refund").json()
    id, state = paused["run_id"], paused["state"]
    edited = {**state, "decisions": [{**APPROVE[0], "always": True, "message": None, "by": "ann"}]}
    for who in ("vic", "uma", "ulf"):
        for path in (RUNS, f"{RUNS}/stream"):
            for body in ({"run_id": id}, {"state": state}, {"run_id": id, "background": True}):
                assert post(http, who, path, **body, decisions=APPROVE).status_code == 403
        assert post(http, who, f"{RUNS}/{id}/events", name="approve", data=APPROVE[0]).status_code == 403
        assert press(who, "/do/approve", id=id, call="refund_1").status_code == 403
    assert [post(http, who, state=edited).status_code for who in ("vic", "ann", "ulf")] == [403, 403, 404]
    assert post(http, "uma", state=edited).json()["status"] == "paused"
    assert post(http, "ann", run_id=id, decisions=[{**APPROVE[0], "by": "oli"}]).status_code == 403
    assert (paid, decided(id)) == ([], [])
    inboxes = [page(who, f"/item?id={id}") for who in ("vic", "ann")]
    assert ["/do/approve" in each for each in inboxes] == [False, True]

    assert post(http, "ann", state=edited, decisions=APPROVE).json()["output"] == "refunded 7"
    assert (paid, decided(id, "always")) == (["uma"], [("approve", "ann", False)])


def test_an_approver_cannot_raise_a_budget_or_take_an_operators_other_actions(here, serve, paid):
    http, items = serve(budget_usd=0.0001), papayya.Papayya().items
    id = post(http, "uma", headers={"Idempotency-Key": "once"}, message="Refund").json()["run_id"]
    if items.get(id)["interruptions"]:
        post(http, "ann", run_id=id, decisions=APPROVE)
    before = items.get(id)
    assert (before["status"], before["pause_reason"]) == ("paused", "budget")

    [cluster] = papayya.Papayya().triage.clusters(run_id=id)
    for action in ("resume", "replay", "cancel", "dismiss", "release", "discard"):
        for path, target in (("item", id), ("cluster", cluster["id"]), ("resume-run", id)):
            fields = {"id": target, "action": action, "budget": "5", "shown": cluster["shown"]}
            assert press("ann", f"/do/{path}", **fields).status_code == 403
    assert press("ann", "/do/approve", id=id, call="refund_1", budget="5").json()["tone"] == "failed"
    for path, body, status in (
        (RUNS, {"run_id": id}, 403),
        (RUNS, {"run_id": id, "decisions": APPROVE, "budget_usd": 5}, 422),
        (f"{RUNS}/{id}/events", {"name": "resume", "data": {"budget_usd": 5}}, 403),
        (f"{RUNS}/{id}/cancel", {}, 403),
        (RUNS, {"message": "Refund"}, 403),
    ):
        assert post(http, "ann", path, **body).status_code == status
    assert (
        post(http, "uma", headers={"Idempotency-Key": "once"}, message="Refund").json()["status"] == "paused"
    )
    assert items.get(id) == before and "/do/item" not in page("ann", f"/item?id={id}")

    assert press("oli", "/do/item", id=id, action="resume", budget="5", by="ann").json()["tone"] == "ok"
    assert decided(id, "budget_usd")[-1] == ("resume", "oli", 5)
    assert "New limit: $5.00" in page("vic", f"/item?id={id}")


def test_a_run_is_hidden_from_other_users(here, serve):
    http, key = serve(), {"Idempotency-Key": str(uuid.uuid4())}
    id, other = (post(http, who, headers=key, message="Refund").json()["run_id"] for who in ("uma", "ulf"))
    assert id != other
    assert [http.get(f"{RUNS}/{id}", headers=as_(who)).status_code for who in ("uma", "vic")] == [200, 200]
    hidden = [http.get(f"{RUNS}/{id}{end}", headers=as_("ulf")) for end in ("", "/events")]
    hidden += [post(http, "ulf", f"{RUNS}/{id}/cancel"), post(http, "ulf", run_id=id)]
    hidden += [post(http, "ulf", f"{RUNS}/{id}/events", question_id="any")]
    unknown = http.get(f"{RUNS}/none", headers=as_("ulf")).text.replace("none", id)
    assert {(each.status_code, each.text) for each in hidden} == {(404, unknown)}
    assert post(http, "uma", f"{RUNS}/{id}/cancel?by=oli").status_code == 403

    post(http, "uma", f"{RUNS}/{id}/cancel")
    post(http, "key", f"{RUNS}/{other}/cancel?by=kim")
    for each in (id, other):  # A workflow reports its cancellation to the ledger before it ends.
        here.wait_for_close(each)
    assert decided(id) + decided(other) == [("cancel", "uma"), ("cancel", "kim")]


def test_a_session_belongs_to_its_first_user(each_here, serve, model):
    def status(who, session, path=RUNS, **body):
        return post(http, who, path, message=f"I am {who}", session_id=session, **body).status_code

    model.respond, http = None, serve()
    own, older, nobodys, raced = (str(uuid.uuid4()) for _ in range(4))
    assert status("uma", own) == 200
    for who in ("ulf", "oli", "key"):
        tries = [status(who, own), status(who, own, f"{RUNS}/stream"), status(who, own, background=True)]
        assert tries == [403] * 3
    assert [status("ulf", each, user_id="uma") for each in (own, None)] == [403, 403]
    assert status("ulf", None, context={"user_id": "uma"}) == 403
    assert status("key", own, user_id="uma") == 200 and status("uma", " ") == 422
    asyncio.run(papayya.db.session(own).clear_session())
    assert status("ulf", own) == 403

    # These two were begun before the server had a hook.
    shop([])().run_sync("Hi", session=older, user_id="uma")
    asyncio.run(papayya.db.session(nobodys).add_items([{"role": "user", "content": "Private"}]))
    assert [status("ulf", older), status("uma", older), status("uma", nobodys)] == [403, 200, 403]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda who: status(who, raced), ["uma", "ulf"])) == [200, 403]


def test_a_question_is_answered_by_its_user_or_an_approver(here, serve, model):
    def question():
        found = items.list(agent="shop")
        return next(
            ((each["id"], wait["id"]) for each in found for wait in items.get(each["id"])["waits"]), None
        )

    http, items = serve(), papayya.Papayya().items
    model.respond = play(calls(("ask", {"question": "Size?"})), echo)
    with ThreadPoolExecutor(1) as pool:
        for who in ("uma", "ann"):
            run = pool.submit(post, http, "uma", message="A coat")
            id, question_id = until(question, "the question")
            path, answer = f"{RUNS}/{id}/events", {"question_id": question_id, "data": "M"}
            refused = [post(http, "vic", path, **answer), post(http, who, path, **answer, by="oli")]
            refused += [post(http, who, path, name="answer", data="M")]
            refused += [press("vic", "/do/answer", id=id, question=question_id, answer="M")]
            assert post(http, who, path, **answer).status_code == 200
            assert [each.status_code for each in refused] == [403] * 4
            assert run.result().json()["output"] == "M"
            assert decided(id, "event") == [("event", who, {"name": "answer", "data": "M"})]


def test_an_approver_who_closes_a_stream_does_not_cancel_the_run(here, serve, model):
    async def approve_and_leave():
        body = json.dumps({"run_id": id, "decisions": APPROVE}).encode()
        incoming = [{"type": "http.request", "body": body}]

        async def receive():
            if incoming:
                return incoming.pop()
            await asyncio.to_thread(asked.wait, 60)
            return {"type": "http.disconnect"}

        headers = [(b"x-name", b"ann"), (b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": f"{RUNS}/stream", "query_string": b""}
        await http.app({**scope, "headers": headers}, receive, lambda _: asyncio.sleep(0))

    http, asked, left = serve(), threading.Event(), threading.Event()
    id = post(http, "uma", message="Refund").json()["run_id"]
    model.respond = lambda request: (asked.set(), left.wait(60), chat("Done."))[-1]
    http.portal.call(approve_and_leave)
    left.set()
    assert papayya.Papayya().items.wait(id, timeout=60)["status"] == "completed"


def test_an_agent_can_refuse_approvals_that_name_nobody(here, serve, paid):
    http, items = serve(require_named_approver=True), papayya.Papayya().items
    ids = [post(http, "key", message="Refund").json()["run_id"] for _ in range(3)]
    for body in ({}, {"background": True}):
        refused = post(http, "key", run_id=ids[0], decisions=[{**APPROVE[0], "by": " "}], **body)
        assert refused.status_code == 422 and "requires a named approver" in refused.text
    with pytest.raises(papayya.PapayyaAPIError, match="requires a named approver"):
        items.approve(ids[0], always=True)
    here.handle(ids[0], lambda handle: handle.signal("approve", {}))
    assert "requires a named approver" in until(lambda: items.decisions(ids[0]), "the signal")[0]["refusal"]
    assert "fill in your name" in press("", "/do/approve", None, id=ids[0], call="refund_1").json()["text"]
    assert ['name="by"' in page("ann", f"/item?id={ids[0]}", hook) for hook in (None, authenticate)] == [1, 0]
    assert paid == [] and items.get(ids[0])["interruptions"]

    edit = '{"order": 8}'
    press("", "/do/approve", None, id=ids[0], call="refund_1", by="Kim <b>", arguments=edit)
    post(http, "key", run_id=ids[1], decisions=[{**APPROVE[0], "by": "kim"}])
    post(
        http, "key", run_id=ids[2], decisions=[{**APPROVE[0], "approve": False, "rejection_message": "<No>"}]
    )
    assert decided(ids[1]) == [("approve", "kim")]
    tables = [page("vic", f"/item?id={id}").partition("<h2>Decisions")[2] for id in (ids[0], ids[2])]
    edited, rejected = (" ".join(html.unescape(re.sub(r"<[^>]*>", " ", each)).split()) for each in tables)
    assert 'approve refund_1 Kim <b> Edited arguments { "order": 8 } It was applied.' in edited
    assert "reject refund_1 not recorded <No> It was applied." in rejected
