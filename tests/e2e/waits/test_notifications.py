"""The webhook that is told of approvals, questions, and runs that pause or end."""

import base64
import hmac
import json
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from billing_provider import Say
from databases import on_one_database
from servers import until
from waiting_app import APP
from webhooks import RAW_KEY, SECRET


class Receiver(BaseHTTPRequestHandler):
    """It checks each signature, and refuses each notification's first delivery if the server `is_flaky`."""

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        id, moment = self.headers["webhook-id"], self.headers["webhook-timestamp"]
        signature = base64.b64encode(hmac.digest(RAW_KEY, f"{id}.{moment}.".encode() + body, "sha256"))
        is_signed = self.headers["webhook-signature"] == f"v1,{signature.decode()}"
        is_fresh, is_first = abs(time.time() - int(moment)) < 60, id not in server.tried
        assert server.tried.setdefault(id, body) == body
        status = 401 if not (is_signed and is_fresh) else 503 if server.is_flaky and is_first else 200
        if status == 200:
            server.received.append(json.loads(body))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def webhook(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    server.received, server.tried, server.is_flaky = [], {}, False
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/a-secret-path"
    server.env = {"PAPAYYA_WEBHOOK_URL": url, "PAPAYYA_WEBHOOK_SECRET": SECRET}
    server.next = lambda count: until(lambda: len(server.received) >= count and server.received[count - 1])
    yield server
    server.shutdown()
    server.server_close()


@on_one_database("postgres")
def test_each_is_signed_retried_sent_once_and_linked_to_the_dashboard(each_project, billing, webhook):
    project, webhook.is_flaky = each_project, True
    billing.brain = lambda turn: Say("Hello.", tokens=10_000)
    project.write(APP)
    dashboard = project.listening("ui").url
    project.workers(2, **webhook.env, PAPAYYA_DASHBOARD_URL=f"{dashboard}/")
    client = project.client

    id = client.items.create("banker", {"tag": "<!channel>", "amounts": [500]})["id"]
    approval = webhook.next(1)
    assert (approval["type"], approval["data"]["id"]) == ("approval.waiting", id)
    assert approval["data"]["arguments"] == {"tag": "<!channel>", "amount": 500}
    assert "&lt;!channel&gt;" in approval["text"] and f"<{approval['data']['url']}|" in approval["text"]
    client.items.approve(id, approval["data"]["call_id"])
    assert webhook.next(2)["data"]["counts"] == {"completed": 1}

    run = client.runs.create("sizes", [{"input": "Ada"}])["id"]
    question = webhook.next(3)["data"]
    assert (question["question"], question["group_id"]) == ("Which <b>size</b>, Ada?", run)
    client.runs.cancel(run)
    assert webhook.next(4)["data"]["status"] == "cancelled"

    run = client.runs.create("child", [{"input": f"row {n}"} for n in range(4)], budget_cents_cap=1.2)["id"]
    assert (webhook.next(5)["data"]["id"], webhook.next(5)["data"]["reason"]) == (run, "budget")
    client.runs.resume(run, budget_usd=1)
    assert webhook.next(6)["data"]["cost_usd"] == pytest.approx(billing.bill)

    types = ["approval.waiting", "run.ended", "question.waiting", "run.ended", "run.paused", "run.ended"]
    assert [each["type"] for each in webhook.received] == types and len(webhook.tried) == 6
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert {opener.open(each["data"]["url"]).status for each in webhook.received} == {200}
    assert "a-secret-path" not in "".join(map(project.history, webhook.tried))


def test_a_command_sends_its_notifications_before_it_exits(project, billing, webhook):
    project.write(APP)
    (project.folder / "rows.csv").write_text("text\nfine\nrisky\n")
    project.cli("run", "app.py:child", "--file", "rows.csv", expect=3, **webhook.env)
    [approval] = webhook.received
    project.client.items.approve(approval["data"]["id"])
    project.cli("run", "app.py:child", "--file", "rows.csv", **webhook.env)

    assert [each["type"] for each in webhook.received] == ["approval.waiting", "run.ended"]
    assert webhook.received[1]["text"].startswith("A run of 2 items of child has ended: 2 completed.")


def test_a_caller_leaves_notifications_to_the_workers(project, billing, webhook):
    project.write(APP)
    project.worker(**webhook.env)
    (project.folder / "rows.csv").write_text("text\nfine\n")
    elsewhere = {**webhook.env, "PAPAYYA_WEBHOOK_URL": f"http://127.0.0.1:{billing.server_port}/own"}
    caller = project.cli("run", "app.py:child", "--file", "rows.csv", **elsewhere)

    assert webhook.next(1)["type"] == "run.ended"
    [id] = webhook.tried
    assert f"{caller.pid}@" not in project.history(id)


def test_a_webhook_without_a_secret_is_refused_at_the_start(project, billing, webhook):
    project.write(APP)
    url = webhook.env["PAPAYYA_WEBHOOK_URL"]

    assert "Set PAPAYYA_WEBHOOK_SECRET" in project.refusal("worker", "app.py", PAPAYYA_WEBHOOK_URL=url)
