import uuid

import pytest
from billing_provider import BillingProvider, Say
from projects import Project
from short_timeouts import set_timings, short_timeouts  # noqa: F401
from waiting_app import APP


@pytest.fixture(scope="session")
def fleets(temporal):
    """By database, a project with two workers of two slots, and its provider. No test stops those workers."""
    made = {}
    yield made
    for project, provider in made.values():
        project.close()
        provider.shutdown()
        provider.server_close()


def pytest_generate_tests(metafunc):
    """A test runs on both databases, unless it is marked as not depending on SQL.

    One that takes `in_parent` also runs with its children in each place. Only `make soak` tries every pair.
    """
    if "shared_fleet" not in metafunc.fixturenames:
        return
    is_once = metafunc.definition.get_closest_marker("any_database") is not None
    databases = ["sqlite"] if is_once else ["sqlite", "postgres"]
    if "in_parent" not in metafunc.fixturenames:
        metafunc.parametrize("shared_fleet", databases, indirect=True)
        return
    usual = {("sqlite", True), (databases[-1], False)}
    cases = [
        pytest.param(
            database,
            in_parent,
            id=f"{database}-{place}",
            marks=() if (database, in_parent) in usual else pytest.mark.soak_only,
        )
        for database in databases
        for in_parent, place in ((False, "on workers"), (True, "in the parent's process"))
    ]
    metafunc.parametrize(("shared_fleet", "in_parent"), cases, indirect=["shared_fleet"])


@pytest.fixture
def shared_fleet(request, fleets, temporal, tmp_path_factory):
    if (database := request.param) not in fleets:
        url = request.getfixturevalue("postgres").new_database() if database == "postgres" else None
        project, provider = Project(tmp_path_factory.mktemp("fleet"), temporal, url), BillingProvider()
        fleets[database] = project, provider
        project.settings.update(provider.env, PAPAYYA_WORKLOAD_PAUSE_WINDOW="0")
        project.write(APP)
        project.workers(2, "--concurrency", "2")
    return fleets[database]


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
