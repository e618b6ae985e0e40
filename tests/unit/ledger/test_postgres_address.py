"""Postgres addresses are read as the tools that hand them out mean them. Nothing here connects."""

import ssl
import traceback
from urllib.parse import parse_qsl

import pytest

from papayya._ledger.backends.postgres_address import is_postgres, parse
from papayya.errors import SetupError

URL = "postgresql://me:hunter2@db.test/app"


@pytest.fixture(autouse=True)
def authority(tmp_path, monkeypatch):
    """The system's certificate authorities, in a home folder that has none of its own."""
    (path := tmp_path / "system.pem").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(path))
    return str(path)


def for_driver(text):
    return dict(parse_qsl(parse(text).urls[0].partition("?")[2]))


@pytest.mark.parametrize(
    "text",
    [
        "postgres://me%40corp:p%40ss%2F%20w@db.test:6543/app?sslmode=require",
        " postgresql+psycopg2://me@corp:p@ss%2F w@db.test:6543/app?ssl=require\r\n",
        "postgresql://db.test:6543?database=app&user=me@corp&password=p@ss/+w&sslmode=require",
        "host=db.test port=6543 dbname=app user=me@corp password='p@ss/ w' sslmode=require",
        "sslmode=require hostaddr=db.test port=6543 dbname=app user=me@corp password='p@ss/ w'",
    ],
)
def test_each_form_gives_the_same_address(text):
    assert is_postgres(text)
    assert (parse(text).location, parse(text).password) == ("postgresql://db.test:6543/app", "p@ss/ w")
    assert for_driver(text) == {
        "host": "db.test:6543",
        "user": "me@corp",
        "dbname": "app",
        "sslmode": "require",
    }
    assert "p@ss" not in repr(parse(text))


@pytest.mark.parametrize(
    ("text", "location"),
    [
        ("postgresql://me@/app?host=/cloudsql/p:r:i", "/cloudsql/p:r:i/app"),
        ("postgresql://me@localhost/app?host=/cloudsql/p:r:i", "/cloudsql/p:r:i/app"),
        ("postgresql+pg8000://me@/app?unix_sock=/s/.s.PGSQL.5432", "/s/.s.PGSQL.5432/app"),
        ("postgresql://me@%2Frun%2Fpg/app", "/run/pg/app"),
        ("postgresql://me@a.test:1,[::1]:2/app", "a.test:1,[::1]:2/app"),
        ("postgresql://me@/app?host=a.test:1&host=b.test:2", "a.test:1,b.test:2/app"),
        ("host=::1,b.test port=1,2 dbname=app", "[::1]:1,b.test:2/app"),
        ("postgresql:///app", "/app"),
    ],
)
def test_hosts(text, location):
    assert parse(text).location == f"postgresql://{location}"


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        (URL, "prefer"),
        (f"{URL}?ssl=true", "require"),
        (f"{URL}?ssl=false", "disable"),
        (f"{URL}?ssl=true&sslmode=prefer", "require"),
        (f"{URL}?ssl=0&sslmode=require", "require"),
        (f"{URL}?sslmode=no-verify", "require"),
        (f"{URL}?channel_binding=require", "require"),
        (f"{URL}?sslrootcert=~/system.pem", "require"),
        (f"{URL}?sslmode=prefer&sslrootcert=~/system.pem", "require"),
        (f"{URL}?sslmode=require&sslrootcert=system", "verify-full"),
        (f"{URL}?sslmode=require&sslaccept=strict", "verify-full"),
    ],
)
def test_the_strictest_request_for_tls_wins(text, mode, authority):
    options = for_driver(text)
    assert options["sslmode"] == mode
    assert options.get("sslrootcert") == (authority if mode == "verify-full" or "~" in text else None)


def test_the_environment_and_a_service_file_are_honoured(monkeypatch, tmp_path):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    assert parse(URL).binds_channel and for_driver(URL)["sslmode"] == "verify-full"
    (tmp_path / ".pg_service.conf").write_bytes(
        b"[ours]\r\nhost=db.test\r\npassword=5%\r\nsslmode=require\r\n"
    )
    assert (parse("service=ours").password, for_driver("service=ours")["sslmode"]) == ("5%", "require")
    monkeypatch.setenv("PGSERVICE", "ours")
    assert for_driver("dbname=app") == {"host": "db.test", "dbname": "app", "sslmode": "require"}


@pytest.mark.parametrize("text", [f"jdbc:{URL}", "Server=db.test;Password=x", "mysql://db.test/app", "host"])
def test_other_programs_addresses_are_not_taken_for_ours(text):
    assert not is_postgres(text)


def test_other_options():
    address = parse(
        f"{URL}?options=endpoint%3Dep-1%20-c%20work_mem%3D8MB%20--lock-timeout%3D3s&schema=My%20App&jit=off"
        "&pgbouncer=true&connection_limit=2&connect_timeout=15&command_timeout=0&application_name=shop&supa=x"
    )
    assert address.settings == {
        "work_mem": "8MB",
        "lock_timeout": "3s",
        "search_path": '"My App"',
        "jit": "off",
    }
    assert (address.routing, address.application_name, address.is_pooled) == ("endpoint=ep-1", "shop", True)
    assert (address.connection_limit, address.connect_seconds, address.statement_seconds) == (2, 15, None)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("host=caf\udce9", "not UTF-8"),
        (f"{URL}?sslmod=require", "the option 'sslmod'"),
        (f"{URL}?require_auth=scram-sha-256", "the option 'require_auth'"),
        (f"{URL}?sslidentity=me.p12", "the option 'sslidentity'"),
        (f"{URL}?gssencmode=require", "cannot honour gssencmode"),
        (f"{URL}?sslmode=yes", "sslmode must be one of"),
        (f"{URL}?channel_binding=required", "channel_binding must be one of"),
        (f"{URL}?channel_binding=require&sslmode=disable", "needs TLS"),
        (f"{URL}?channel_binding=require&host=/run/pg", "needs a TCP host"),
        (f"{URL}?sslmode=verify-ca", "Give it as sslrootcert"),
        (f"{URL}?sslmode=verify-full&sslrootcert=missing.pem", "no file missing.pem"),
        (f"{URL}?sslcrl=~/system.pem", "sslcrl needs"),
        (f"{URL}?hostaddr=127.0.0.1", "both host and hostaddr"),
        (f"{URL}?connect_timeout=soon", "connect_timeout must be a number"),
        (f"{URL}?options=-c%20jit", "-c name=value"),
        ("service=missing", "cannot be read"),
        ("postgresql://me:hunter2/x@db.test/app", "Percent-encode"),
        ("postgresql://me:12?hunter2=x@db.test/app", "Percent-encode"),
        ("postgresql://me:a@b?hunter2@db.test/app", "Percent-encode"),
        ("postgresql://me:hunter2", "check the host and the port"),
        ("postgresql://me:a@b?hunter2=x@db.test/app", "Percent-encode"),
        ("host=db.test password=a hunter2", "Put quotes"),
        ("host=db.test;password=hunter2", "check the host and the port"),
    ],
)
def test_what_cannot_be_honoured_is_refused_without_the_password(text, says):
    with pytest.raises(SetupError, match=says) as refusal:
        parse(text)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))
