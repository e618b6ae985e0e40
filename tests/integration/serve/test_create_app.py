"""`create_app`, in the test's own process."""

import asyncio
import json

import httpx2
import pytest

import papayya
from papayya.serve import MissingAPIKey, create_app, resolve_api_key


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


def test_a_stream_reports_a_missing_service_without_its_address(here, model, caplog):
    class Greeter(papayya.Agent):
        name, model = "greeter", "gpt-4o-mini"

        def instructions(self, *context):
            raise papayya.errors.SetupError("Nothing answers at db.internal.")

    async def stream(app):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://test") as http:
            return (await http.post("/agents/greeter/runs/stream", json={"message": "Hi"})).text

    text = asyncio.run(stream(create_app([Greeter], api_key=None)))
    event = json.loads(text.splitlines()[0].removeprefix("data: "))
    assert (event["type"], event["status"]) == ("error", 503)
    assert "db.internal" not in text and "db.internal" in caplog.text
