import ast
import atexit
import copy
import gc
import os
import signal
import uuid

import hypothesis
import pytest
from ast_guard import parse_without_collecting
from billing_provider import BillingProvider
from ledgers import open_ledger, start_firewall  # noqa: F401
from projects import Project
from provider import Provider
from servers import FULL_SIZE, PgBouncer, Postgres, Temporal, pgbouncer_program, postgres_programs

import papayya
from papayya import _runtime
from papayya._ledger.open_databases import Database
from papayya._ledger.tables import agents
from papayya.durable import FileStore, MemoryStore, SQLiteStore
from papayya.worker.shutdown import stop_hosts


def pytest_configure():
    examples = 2000 if FULL_SIZE else 100
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        max_examples=examples,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")
    # No test may reach the developer's own Temporal, database or provider account.
    for name in list(os.environ):
        if (
            name.startswith(("TEMPORAL_", "PAPAYYA_", "OPENAI_", "ANTHROPIC_", "PG"))
            and name != "PAPAYYA_TEMPORAL_BIN"
        ):
            del os.environ[name]
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    ast.parse = parse_without_collecting
    gc.set_threshold(20_000)  # By default, collecting garbage takes a tenth of this process's time.


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    """Freeze the heap. pytest's last collections would be slow, and xdist interrupts a slow exit."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or SDK clients outlive the modules that their finalizers need.


@pytest.fixture(autouse=True)
def own_prices_and_limits(monkeypatch):
    """What a test gives to `set_price` and `set_rate_limit` ends with the test."""
    runtime = _runtime.current()
    for name in ("prices", "rate_limits"):
        monkeypatch.setattr(runtime, name, copy.deepcopy(getattr(runtime, name)))


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    server = Temporal(tmp_path_factory.mktemp("temporal"))
    yield server
    stop_hosts()  # As at exit, but while the server is still there.
    server.kill()


@pytest.fixture
def own_temporal(tmp_path):
    """A server that the test may kill."""
    server = Temporal(tmp_path)
    yield server
    server.kill()


@pytest.fixture(scope="session")
def postgres_bin():
    if programs := postgres_programs():
        return programs
    reason = "POSTGRES IS NOT BEING TESTED: install micromamba, mamba, conda or Postgres itself"
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def postgres(postgres_bin, temporal):
    server = Postgres(postgres_bin)
    yield server
    stop_hosts()
    server.remove()


@pytest.fixture(scope="session")
def pgbouncer_bin():
    if program := pgbouncer_program():
        return program
    reason = "PGBOUNCER IS NOT BEING TESTED: install the package pgbouncer"
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def start_pgbouncer(pgbouncer_bin, postgres):
    """Call `start_pgbouncer("transaction")`, with any other settings as keywords."""
    started = []

    def start(mode, **settings):
        started.append(PgBouncer(pgbouncer_bin, postgres, mode, **settings))
        return started[-1]

    yield start
    for each in started:
        each.remove()


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None


@pytest.fixture
def make_project(tmp_path):
    made = []

    def make(temporal=None, database_url=None):
        folder = tmp_path / f"project{len(made)}"
        folder.mkdir()
        made.append(Project(folder, temporal, database_url))
        return made[-1]

    yield make
    for project in made:
        project.close()


@pytest.fixture
def project(make_project, temporal):
    """A project on SQLite, for tests whose programs run in processes of their own."""
    return make_project(temporal)


@pytest.fixture
def each_project(make_project, temporal, database_url):
    """The same, on each database."""
    return make_project(temporal, database_url)


@pytest.fixture(scope="session")
def shared_projects():
    return {}


@pytest.fixture
def hosted_on(request, shared_projects, temporal, tmp_path_factory, monkeypatch):
    """Make the test's own process a caller. Tests share a project, as each keeps pollers until exit."""

    def use(database):
        if database not in shared_projects:
            url = request.getfixturevalue("postgres").new_database() if database == "postgres" else None
            shared_projects[database] = Project(tmp_path_factory.mktemp(database), temporal, url)
        shared_projects[database].set_env(monkeypatch)
        # Tests use the same names for agents, so earlier tests' failures could pause this one's.
        Database().opening().result().write(lambda db: db.execute(agents.delete())).result()
        return shared_projects[database]

    yield use
    for project in shared_projects.values():
        project.close()


@pytest.fixture
def here(hosted_on):
    return hosted_on("sqlite")


@pytest.fixture(params=["sqlite", "postgres"])
def each_here(request, hosted_on):
    return hosted_on(request.param)


@pytest.fixture(params=["sqlite", "postgres"])
def client(request, hosted_on):
    """A client on Temporal, with each database."""
    hosted_on(request.param)
    with papayya.Papayya() as client:
        yield client


class JustFourMethods:
    """The least that a custom store can be."""

    def __init__(self):
        self.items = {}

    def load(self, run_id):
        return self.items.get(run_id)

    def save_task(self, run_id, entry):
        self.items[run_id].tasks.append(entry)

    def set_status(self, run_id, status, output=None):
        self.items[run_id].status = status

    def create(self, checkpoint):
        self.items[checkpoint.run_id] = checkpoint


STORES = {
    "memory": lambda folder: MemoryStore(),
    "file": lambda folder: FileStore(folder / "new" / "checkpoints"),
    "sqlite-store": lambda folder: SQLiteStore(folder / "new" / "local.db"),
    "custom": lambda folder: JustFourMethods(),
}


@pytest.fixture(params=["memory", "file", "sqlite-store"])
def store(request, tmp_path):
    return STORES[request.param](tmp_path)


@pytest.fixture(params=[*STORES, "sqlite", "postgres"])
def any_store(request, tmp_path):
    """Each store, then `None` for Temporal with each database."""
    if request.param in STORES:
        return STORES[request.param](tmp_path)
    request.getfixturevalue("hosted_on")(request.param)
    return None


@pytest.fixture
def reopen(any_store):
    """Each call gives a new handle on the same item, on every kind of store."""
    run_id = str(uuid.uuid4())
    with papayya.Papayya(store=any_store) as client:
        yield lambda **options: client.item("tester", run_id=run_id, **options)


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def model(provider, monkeypatch):
    """The provider, as the one behind every model's name, for this process and those that it starts."""
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_BASE_URL", provider.url)
        monkeypatch.setenv(f"{maker}_API_KEY", "a-key-for-the-tests")
    return provider


@pytest.fixture
def billing(monkeypatch):
    """A strict provider that keeps its own bill, behind every model's name."""
    server = BillingProvider()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
    server.server_close()
