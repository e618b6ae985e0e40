"""An agent whose refunds need approval, and a caller of the HTTP server."""

import json

import httpx2
from provider import calls, echo, play

KEY = "a-long-key-for-the-tests"
REFUNDING = play(calls(("refund", {"order": 7})), echo)
SUPPORT = """
@tool(needs_approval=True)
def refund(order: int) -> str:
    \"\"\"Pay an order back.\"\"\"
    return did(f"refunded {order}")

class Support(Agent):
    name = "support"
    instructions = "Help."
    model = "gpt-6-luna"
    tools = [refund]
"""


class Api:
    def __init__(self, url, key=KEY):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False)

    def post(self, body, agent="support", route="runs", **headers):
        headers = {"Content-Type": "application/json", **headers}
        return self.http.post(f"/agents/{agent}/{route}", content=json.dumps(body), headers=headers)

    def run(self, **body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, **body):
        response = self.post(body, route="runs/stream")
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *lines, last = [line[6:] for line in response.text.split("\n\n") if line.startswith("data: ")]
        assert last == "[DONE]"
        return [json.loads(line) for line in lines]


def decided(paused, approve=True, **more):
    return [{"call_id": each["call_id"], "approve": approve, **more} for each in paused["interruptions"]]
