import uuid

import pytest
from billing_provider import BillingProvider, Say
from projects import Project
from short_timeouts import set_timings, short_timeouts  # noqa: F401
from waiting_app import APP


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared_fleet(request, temporal, tmp_path_factory):
    """Two workers of two slots, for the tests that do not stop them."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    project, provider = Project(tmp_path_factory.mktemp("fleet"), temporal, url), BillingProvider()
    project.settings.update(provider.env, PAPAYYA_WORKLOAD_PAUSE_WINDOW="0")
    project.write(APP)
    try:
        project.workers(2, "--concurrency", "2")
        yield project, provider
    finally:
        project.close()
        provider.shutdown()
        provider.server_close()


@pytest.fixture
def fleet(shared_fleet):
    return shared_fleet[0]


@pytest.fixture
def fleet_model(shared_fleet):
    """The fleet's provider, with an empty bill. It answers with the prompt in capitals."""
    provider = shared_fleet[1]
    provider.brain = lambda turn: Say(turn.prompt.upper(), tokens=10_000)
    provider.answered, provider.charges = [], []
    return provider


@pytest.fixture
def items(fleet):
    return fleet.client.items


@pytest.fixture
def tag():
    return f"t{uuid.uuid4().hex[:8]}"
