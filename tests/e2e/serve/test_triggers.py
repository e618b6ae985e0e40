"""Deliveries to `papayya serve`, and the workers that run them."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
from databases import on_one_database
from webhooks import SECRET, as_github, signed

APP = """
@papayya.trigger(name="orders", secret_env="ORDERS_SECRET")
@agent
def handle(order: int):
    step(did)(f"order {order}")
    return papayya.active_item().metadata["event_type"]
"""


def receiver(project):
    project.write(APP)
    url = project.listening("serve", "app.py", PAPAYYA_API_KEY="unused here", ORDERS_SECRET=SECRET).url
    return lambda body, headers: httpx2.post(
        f"{url}/triggers/orders", content=body, headers=headers, timeout=60, trust_env=False
    )


@on_one_database("postgres")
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
    from_github = other, {**as_github(other), "X-GitHub-Event": "issues"}
    more = [(body, signed(body, "event-2")), from_github, from_github]
    answers = [servers[1](*delivery).json() for delivery in more]
    assert [each["duplicate"] for each in answers] == [False, False, True]
    types = [each_project.wait_until(each["run_id"], status="completed")["output"] for each in answers]
    assert types == [None, "issues", "issues"]
    assert sorted(each_project.effects) == ["order 7", "order 7", "order 8"]


def test_projects_that_share_a_namespace_each_run_the_same_event(project, make_project, temporal):
    body = b'{"order": 7}'
    without_worker = receiver(make_project(temporal))(body, signed(body)).json()["run_id"]
    id = receiver(project)(body, signed(body)).json()["run_id"]
    assert id != without_worker
    project.worker()
    project.wait_until(id, status="completed")
    assert project.effects == ["order 7"]


def test_a_trigger_is_not_served_without_its_secret(project):
    project.write(APP)
    assert "Set ORDERS_SECRET" in project.refusal("serve", "app.py", "--no-auth")
