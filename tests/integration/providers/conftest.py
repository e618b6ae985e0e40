import uuid

import pytest
from short_timeouts import set_timings  # noqa: F401


@pytest.fixture
def id():
    return str(uuid.uuid4())


@pytest.fixture
def billing(billing, monkeypatch):
    """Each test has a key of its own, since the ledger remembers how a key's endpoint has behaved."""
    key = f"key-{uuid.uuid4().hex}"
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_API_KEY", key)
    billing.brain = lambda turn: f"Re: {turn.prompt}"
    return billing
