"""The addresses, certificates and roles of managed services, on a local server that insists on TLS."""

import array
import asyncio
import shutil
import ssl
import subprocess
import traceback
import uuid

import pytest
from ledgers import sql
from servers import UNPRIVILEGED, Postgres, free_port, until

from papayya._ledger.ledger import LedgerUnavailable
from papayya._util.threads import shared_loop
from papayya.context._vectors import postgres_search
from papayya.context._vectors.collection import VectorCollection, record_change
from papayya.errors import SetupError

URL = "postgresql://app:hunter2%2F%C3%A9@127.0.0.1:{port}/app"
RULES = """
local all all scram-sha-256
host all papayya 127.0.0.1/32 trust
hostssl all plain 127.0.0.1/32 password
hostssl all all 127.0.0.1/32 scram-sha-256
"""


def make_certificate(folder, name):
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, **UNPRIVILEGED)


@pytest.fixture(scope="module")
def managed(postgres_bin):
    def configure(folder):
        for name in ("server", "other"):
            make_certificate(folder, name)
        (folder / "pg_hba.conf").write_text(RULES)
        return f"-c ssl=on -k {folder} -c default_transaction_isolation=serializable"

    server = Postgres(postgres_bin, configure)
    roles = (f"CREATE ROLE {name} LOGIN PASSWORD 'hunter2/é';" for name in ("app", "plain", "guest"))
    server.sql("postgres", "".join(roles))
    server.sql("postgres", "CREATE DATABASE app OWNER app")
    yield server
    server.remove()


@pytest.fixture
def open_managed(managed, open_ledger, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(shutil.copy(managed.folder / "server.crt", tmp_path)))
    return lambda text: open_ledger(text.format(port=managed.port, folder=managed.folder))


SHAPES = {
    "neon": f"{URL}?sslmode=require&channel_binding=require",
    "supabase": f"{URL}?sslmode=require&supa=base-pooler.x&pgbouncer=true&connect_timeout=15",
    "rds": URL + "?sslmode=verify-full&sslrootcert={folder}/server.crt&target_session_attrs=read-write",
    "system-authorities": f"{URL}?sslmode=verify-full&sslrootcert=system&channel_binding=require",
    "cloud-sql": "postgresql+asyncpg://app:hunter2%2Fé@/app?host={folder}&port={port}",
    "azure": "host=127.0.0.1 port={port} dbname=app user=app password=hunter2/é sslmode=require",
    "heroku": URL.replace("postgresql", "postgres") + "?ssl=true",
    "prisma": f"{URL}?schema=public&connection_limit=1&pool_timeout=20&sslaccept=strict",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_address_works_for_a_role_without_superuser_rights(open_managed, shape):
    ledger = open_managed(SHAPES[shape])
    is_encrypted = ledger.read(sql, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").result()
    assert is_encrypted == (shape != "cloud-sql") and "hunter2" not in ledger.location
    assert ledger.write(sql, "SHOW transaction_isolation").result() == "read committed"


def test_the_next_host_is_tried_when_one_refuses(open_managed, managed, start_firewall):
    (closed := start_firewall(managed.port)).close()
    assert open_managed(URL.replace("@", f"@127.0.0.1:{closed.port},")).read(sql, "SELECT 1").result() == 1


@pytest.mark.soak_only
def test_the_next_host_is_tried_when_one_is_silent(managed, open_managed, start_firewall):
    (firewall := start_firewall(managed.port)).is_down = True
    both = URL.replace("@", f"@127.0.0.1:{firewall.port},")
    assert open_managed(both).read(sql, "SELECT 1").result() == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (URL + "?sslmode=verify-ca&sslrootcert={folder}/other.crt", "certificate is not trusted"),
        (URL + "?sslrootcert={folder}/other.crt", "certificate is not trusted"),
        (URL + "?sslcert={folder}/server.crt", "sslrootcert is the authority's file"),
        (URL + "?sslmode=disable", "no encryption"),
        (URL.replace("%2F", "x"), "password authentication failed"),
        (URL.replace("%2F", "x") + "?channel_binding=require", "password authentication failed"),
        (URL + "s?channel_binding=require", 'database "apps" does not exist'),
        (URL.replace("app:", "plain:") + "?channel_binding=require", "does not offer it"),
        (URL.replace("app:", "papayya:") + "?channel_binding=require", "does not offer it"),
        (URL + "?schema=missing", "CREATE SCHEMA"),
        (URL.replace("app:", "guest:").replace("/app", "/postgres"), "permission denied for schema public"),
    ],
)
def test_a_refusal_names_its_cause_and_not_the_password(open_managed, text, says):
    with pytest.raises(LedgerUnavailable, match=says) as refusal:
        open_managed(text)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("option", ["sslmode=require", "ssl=true", "channel_binding=require"])
def test_a_server_without_tls_is_refused(postgres, open_ledger, option):
    with pytest.raises(LedgerUnavailable, match=r"rejected SSL|does not offer it"):
        open_ledger(f"postgresql://papayya:x@127.0.0.1:{postgres.port}/postgres?{option}")


def test_channel_binding_notices_a_proxy_that_has_its_own_certificate(managed, open_managed):
    async def carry(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", managed.port)
        far_writer.write(await reader.readexactly(8))
        answer = await far_reader.readexactly(1)
        await far_writer.start_tls(ssl.create_default_context(cafile=managed.folder / "server.crt"), **named)
        writer.write(answer)
        await writer.start_tls(own)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)

    own, named, port = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), {"server_hostname": "127.0.0.1"}, free_port()
    own.load_cert_chain(managed.folder / "other.crt", managed.folder / "other.key")
    background = shared_loop("distance")
    proxy = background.submit(asyncio.start_server(serve, "127.0.0.1", port)).result()
    assert open_managed(f"{URL.format(port=port)}?sslmode=require").read(sql, "SELECT 1").result() == 1
    with pytest.raises(LedgerUnavailable, match="channel binding check failed"):
        open_managed(f"{URL.format(port=port)}?sslmode=require&channel_binding=require")
    background.loop.call_soon_threadsafe(proxy.close)


@pytest.mark.soak_only
def test_a_query_that_times_out_is_cancelled_on_the_server(open_managed):
    ledger = open_managed(f"{URL}?channel_binding=require&command_timeout=5")
    with pytest.raises(LedgerUnavailable, match="did not answer in time"):
        ledger.read(sql, "SELECT pg_sleep(600)").result()
    sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    until(lambda: ledger.read(sql, sleepers).result() == 0)


@pytest.mark.parametrize("mode", [None, "transaction"])
def test_pgvector_in_a_schema_that_is_not_on_the_search_path(
    mode, postgres, start_pgbouncer, open_ledger, monkeypatch
):
    async def store_and_search(ledger, size):
        def store(db):
            collection.create(db)
            collection.insert(db, [{"text": str(n), "embedding": vector(n)} for n in range(5)])
            record_change(db, collection.id, 5)

        def vector(n):
            return array.array("f", [n] * size).tobytes()

        collection = VectorCollection(ledger, uuid.uuid4().hex, "owner", "title", size)
        await collection.prepare()
        await ledger.write(store)
        return [hit.text for hit in await collection.nearest(vector(2.9), 2)]

    def search(role, size=3):
        ledgers[role] = ledgers.get(role) or open_ledger(f"{address}?role={role}")
        return asyncio.run(store_and_search(ledgers[role], size))

    url, ledgers = postgres.new_database(), {}
    address = start_pgbouncer(mode).url(url) if mode else url
    owner, user = (f"{name}_{uuid.uuid4().hex}" for name in ("owner", "user"))
    postgres.sql(url, f"CREATE ROLE {owner}; CREATE ROLE {user}; GRANT CREATE ON SCHEMA public TO {owner}")
    with pytest.raises(SetupError, match="as a superuser run: CREATE EXTENSION vector"):
        search(owner)
    postgres.sql(url, 'CREATE SCHEMA "Their Tools"; CREATE EXTENSION vector SCHEMA "Their Tools"')
    with pytest.raises(SetupError, match=f'GRANT USAGE ON SCHEMA "Their Tools" TO {owner}'):
        search(owner)
    grants = (
        'USAGE ON SCHEMA "Their Tools"',
        *(f"ALL ON ALL {x} IN SCHEMA public" for x in ("TABLES", "SEQUENCES")),
    )
    postgres.sql(url, "".join(f"GRANT {each} TO {owner}, {user};" for each in grants))

    assert search(owner) == search(user) == ["3", "2"]
    with pytest.raises(SetupError, match=f"OWNER TO {user}"):
        search(user, 4)
    monkeypatch.setattr(postgres_search, "SCANNED_UP_TO", 0)
    assert search(user) == search(owner, 2001) == ["3", "2"]
