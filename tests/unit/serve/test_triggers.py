"""What a trigger refuses, before it needs Temporal."""

import json

import pytest
from starlette.testclient import TestClient
from webhooks import SECRET, as_github, signed

import papayya
from papayya.serve import create_app


def test_a_delivery_that_is_unsigned_stale_or_malformed_starts_nothing(tmp_path, monkeypatch):
    @papayya.trigger(name="orders", secret_env="ORDERS_SECRET")
    @papayya.agent
    def handle(order: int):
        raise AssertionError

    def deliver(body, headers):
        return http.post("/triggers/orders", content=body, headers=headers)

    monkeypatch.setenv("PAPAYYA_HOME", str(tmp_path))
    monkeypatch.setenv("ORDERS_SECRET", SECRET)
    http, body = TestClient(create_app([handle], api_key="unused here")), b'{"order": 7}'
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
    assert papayya.Papayya().items.list() == []


def test_a_trigger_is_checked_when_it_is_defined():
    for name, variable in (("a/b", "SECRET"), ("", "SECRET"), ("orders", "not a name")):
        with pytest.raises(ValueError):
            papayya.trigger(name=name, secret_env=variable)
    with pytest.raises(TypeError, match="directly beneath"):
        papayya.trigger(name="orders", secret_env="SECRET")(lambda: None)
