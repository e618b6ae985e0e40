import pytest
from projects import Project
from provider import Provider, chat
from support_agent import KEY, SUPPORT, Api

# A second agent, whose `refund` needs no approval and whose budget covers only one model call.
FRUGAL = """
@tool
def refund(order: int) -> str:
    return did(f"refunded {order}")

class Frugal(Support):
    name, tools, budget_usd = "frugal", [refund], 0.0001
"""


@pytest.fixture(scope="module")
def shared_server(temporal, tmp_path_factory):
    """One `papayya serve`, with its project and its model provider, for tests that do not stop it."""
    project, provider = Project(tmp_path_factory.mktemp("served"), temporal), Provider()
    project.settings.update(OPENAI_BASE_URL=provider.url, OPENAI_API_KEY="a-key-for-the-tests")
    project.write(SUPPORT + FRUGAL)
    try:
        yield project, provider, project.listening("serve", "app.py", PAPAYYA_API_KEY=KEY).url
    finally:
        project.close()
        provider.shutdown()
        provider.server_close()


@pytest.fixture
def served(shared_server):
    """The shared server's project, with no effects logged yet."""
    project = shared_server[0]
    (project.folder / "effects.log").unlink(missing_ok=True)
    return project


@pytest.fixture
def served_model(shared_server):
    """The shared server's model provider, as if it were new."""
    provider = shared_server[1]
    provider.script, provider.respond, provider.requests, provider.closed = [chat()], None, [], 0
    return provider


@pytest.fixture
def api(shared_server, served, served_model):
    return Api(shared_server[2])
