"""A run whose caller leaves is cancelled, however early that is."""

import collections

from provider import HANG, Events, chat, chunk
from servers import until
from support_agent import KEY, SUPPORT, Api


def test_streams_that_are_closed_at_once_are_all_cancelled(project, model):
    project.write(SUPPORT)
    api = Api(project.listening("serve", "app.py", PAPAYYA_API_KEY=KEY).url)
    client = project.client

    def leave(**headers):
        with api.http.stream("POST", "/agents/support/runs/stream", json={"message": "Go"}, headers=headers):
            pass

    def statuses():
        found = collections.Counter(item["status"] for item in client.items.list(limit=200))
        return "running" not in found and len(found) > 1 and found

    model.script = [chat("Kept."), Events([chunk(content="One "), HANG])]
    key = {"Idempotency-Key": "once"}
    assert api.post({"message": "Go"}, **key).json()["output"] == "Kept."
    leave(**key)
    for _ in range(30):
        leave()

    found = until(statuses)
    assert found.keys() == {"cancelled", "completed"} and found["completed"] == 1
    assert api.post({"message": "Go"}, **key).json()["output"] == "Kept."
