import base64
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import papayya

RAW = b"twenty-four bytes of key"
SECRET = f"whsec_{base64.b64encode(RAW).decode()}"
APP = """
@papayya.trigger(name="orders", secret_env="ORDERS_SECRET")
@agent
def handle(order: int):
    return step(did)(f"order {order}")
"""


def signed(body, event="event-1", age=0, key=RAW):
    moment = str(int(time.time() - age))
    digest = hmac.digest(key, f"{event}.{moment}.".encode() + body, "sha256")
    signature = f"v1,b2xk v1,{base64.b64encode(digest).decode()}"  # A sender that rotates keys sends both.
    return {"webhook-id": event, "webhook-timestamp": moment, "webhook-signature": signature}


def as_github(body):
    return {"X-Hub-Signature-256": f"sha256={hmac.digest(SECRET.encode(), body, 'sha256').hex()}"}


def receiver(project):
    project.write(APP)
    url = project.listening("serve", "app.py", PAPAYYA_API_KEY="unused here", ORDERS_SECRET=SECRET).url
    return lambda body, headers: httpx2.post(
        f"{url}/triggers/orders", content=body, headers=headers, timeout=60, trust_env=False
    )


def test_an_event_is_one_run_however_often_it_is_delivered(each_project):
    servers, body = [receiver(each_project) for _ in range(2)], b'{"order": 7}'
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda deliver: deliver(body, signed(body)), servers * 4))
    assert sorted(each.status_code for each in answers) == [200] * 7 + [202]
    [id] = {each.json()["run_id"] for each in answers}
    each_project.worker()
    assert each_project.wait_until(id, status="completed")["item_id"] == "event-1"
    assert servers[0](body, signed(body)).json() == {"agent": "handle", "run_id": id, "duplicate": True}

    other = b'{"order": 8}'
    more = [(body, signed(body, "event-2")), (other, as_github(other)), (other, as_github(other))]
    answers = [servers[1](*delivery).json() for delivery in more]
    assert [each["duplicate"] for each in answers] == [False, False, True]
    for each in answers:
        each_project.wait_until(each["run_id"], status="completed")
    assert sorted(each_project.effects) == ["order 7", "order 7", "order 8"]


def test_projects_that_share_a_namespace_each_run_the_same_event(project, make_project, temporal):
    body = b'{"order": 7}'
    without_worker = receiver(make_project(temporal))(body, signed(body)).json()["run_id"]
    id = receiver(project)(body, signed(body)).json()["run_id"]
    assert id != without_worker
    project.worker()
    project.wait_until(id, status="completed")
    assert project.effects == ["order 7"]


def test_a_delivery_that_is_unsigned_stale_or_malformed_starts_nothing(project):
    deliver, body = receiver(project), b'{"order": 7}'
    for headers in (
        {},
        signed(b'{"order": 8}'),
        signed(body, key=b"another"),
        signed(body, age=400),
        signed(body, age=-400),
        {**signed(body), "webhook-id": "posing-as-new"},
        as_github(b"{}"),
        {"webhook-signature": "v1,é".encode()},
    ):
        assert deliver(body, headers).status_code == 401
    for wrong in (b"{", b"\xff", json.dumps({"order": "seven"}).encode()):
        assert deliver(wrong, signed(wrong)).status_code == 422
    assert "order" in deliver(b"{}", signed(b"{}")).json()["detail"]
    assert project.client.items.list() == []


def test_a_trigger_is_checked_when_it_is_defined_and_served(project):
    for name, variable in (("a/b", "SECRET"), ("", "SECRET"), ("orders", "not a name")):
        with pytest.raises(ValueError):
            papayya.trigger(name=name, secret_env=variable)
    with pytest.raises(TypeError, match="directly beneath"):
        papayya.trigger(name="orders", secret_env="SECRET")(lambda: None)
    project.write(APP)
    assert "Set ORDERS_SECRET" in project.refusal("serve", "app.py", "--no-auth")
