"""Reads a Postgres address: a URL, or libpq's list of `name=value`.

An option is for the driver, is interpreted here, is known to make no difference, or else is a setting of the
server's. No error quotes a password.
"""

import configparser
import contextlib
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode

from papayya._util.display_text import SURROGATE
from papayya.errors import SetupError

_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(?P<rest>.+)", re.I | re.S)
_KEYWORD = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^\\'])*)'|((?:\\.|[^\s\\'])*))(?:\s+|$)")
_HOST = re.compile(r"(/.+|\[[^\]]+\]|[^:;=\[\]/\s]*)(?::(\d*))?")
_MALFORMED = "its address is malformed. Percent-encode any symbols in the password, such as / ? & and %"

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_FOR_DRIVER = (
    *("user", "dbname", "passfile", "target_session_attrs", "krbsrvname", "gsslib", "sslmode", *_FILES),
    *("sslpassword", "sslnegotiation", "ssl_min_protocol_version", "ssl_max_protocol_version"),
)
_INTERPRETED = (
    *("host", "hostaddr", "port", "password", "service", "options", "application_name", "schema"),
    *("pgbouncer", "connect_timeout", "command_timeout", "connection_limit"),
    *("ssl", "sslaccept", "channel_binding", "gssencmode"),
)
# These tune another driver or label the address. Keepalives are always on, and poolers are detected.
_WITHOUT_EFFECT = (
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("client_encoding", "fallback_application_name", "sslcompression", "sslsni", "uselibpqcompat"),
    *("pool_timeout", "statement_cache_size", "prepared_statement_cache_size", "supa", "workaround"),
)
_KNOWN = {*_FOR_DRIVER, *_INTERPRETED, *_WITHOUT_EFFECT}
_ALIASES = {"database": "dbname", "unix_sock": "host"}
_SECURITY_OPTION = re.compile(r"ssl|gss|require|channel", re.I)
_VARIABLES = {
    "PGPASSWORD": "password",
    "PGSERVICE": "service",
    "PGSSLMODE": "sslmode",
    "PGSSLROOTCERT": "sslrootcert",
    "PGSSLCRL": "sslcrl",
    "PGCHANNELBINDING": "channel_binding",
    "PGGSSENCMODE": "gssencmode",
    "PGREQUIREAUTH": "require_auth",
    "PGCONNECT_TIMEOUT": "connect_timeout",
}
"""The variables of libpq's that are read here. asyncpg reads others, such as `PGHOST`."""


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where a Postgres database is, and how to connect to it."""

    location: str
    """The hosts and the database, for messages."""
    urls: tuple[str, ...] = field(repr=False)
    """A URL for each host, with only the options that asyncpg knows, and without the password."""
    password: str | None = field(repr=False)
    application_name: str
    routing: str
    """The part of `options` that is for a proxy, such as Neon's `endpoint=...`."""
    settings: dict[str, str]
    """The server's settings, such as `search_path`."""
    binds_channel: bool
    is_pooled: bool
    """Whether the address says that it is a pooler's. One that does not say so may be too."""
    connection_limit: int | None
    connect_seconds: float | None
    statement_seconds: float | None


def is_postgres(text: str) -> bool:
    first_name = text.partition("=")[0].strip()
    return bool(_URL.fullmatch(text.strip()) or ("=" in text and first_name in _KNOWN))


def parse(text: str) -> Address:
    """Read a URL, or a list of `name=value`. Raises `SetupError` for anything that cannot be honoured."""
    if SURROGATE.search(text):
        raise _refusal("it has bytes that are not UTF-8. Write them percent-encoded, in a URL")
    url = _URL.fullmatch(text := text.strip())
    given = _known(_url_pairs(url["rest"]) if url else _keyword_pairs(text))
    environment = {name: value for key, name in _VARIABLES.items() if (value := os.environ.get(key))}
    given = _from_service((environment | given).get("service")) | given
    options = environment | given
    hosts = _hosts(options)
    if _choice(options, "gssencmode", ("disable", "prefer", "require")) == "require":
        raise _refusal("papayya cannot honour gssencmode=require. Use sslmode=verify-full instead")
    if "require_auth" in options:
        raise _refusal("papayya cannot honour PGREQUIREAUTH. Unset it, and use channel_binding=require")
    binds_channel = _choice(options, "channel_binding", ("disable", "prefer", "require")) == "require"
    if binds_channel and not (options.get("password") and all(map(_is_tcp, hosts))):
        raise _refusal(
            "channel_binding=require needs a TCP host, and a password in the address or PGPASSWORD"
        )
    _settle_tls(options, _ssl_mode(options, given, binds_channel=binds_channel))
    for_driver = {name: options[name] for name in _FOR_DRIVER if name in options}
    routing, settings = _server_settings(options)
    return Address(
        location=f"postgresql://{','.join(hosts)}/{options.get('dbname', '')}",
        urls=tuple(f"postgresql://?{urlencode({**_place(host, options), **for_driver})}" for host in hosts),
        password=options.get("password"),
        application_name=options.get("application_name", "papayya"),
        routing=routing,
        settings=settings,
        binds_channel=binds_channel,
        is_pooled=_choice(options, "pgbouncer", ("true", "1", "false", "0")) in ("true", "1"),
        connection_limit=int(_number(options, "connection_limit", 0)) or None,
        connect_seconds=_number(options, "connect_timeout", 5) or None,
        statement_seconds=_number(options, "command_timeout", 60) or None,
    )


def _refusal(problem: str) -> SetupError:
    return SetupError(f"Cannot use the ledger that PAPAYYA_DATABASE_URL names: {problem}.")


def _url_pairs(rest: str) -> list[tuple[str, str]]:
    before, _, query = rest.partition("?")
    authority, _, database = before.partition("/")
    credentials, _, hosts = authority.rpartition("@")
    user, _, password = credentials.partition(":")
    pairs, written = parse_qsl(query), [each for each in query.split("&") if each]
    # A later @ shows that the password had a / or a ? in it, so that what follows may be part of it.
    has_stray_at = any("@" in each and each.partition("=")[0] not in _KNOWN for each in written)
    if "@" in database or has_stray_at or not all("=" in each for each in written):
        raise _refusal(_MALFORMED)
    # SQLAlchemy repeats `host` for each host. Prisma gives a socket as `host`, after a made-up `localhost`.
    hosts = ",".join(value for name, value in pairs if name == "host") or unquote(hosts)
    parts = {"dbname": database, "user": user, "password": password}
    return [*pairs, ("host", hosts), *((name, unquote(value)) for name, value in parts.items())]


def _keyword_pairs(text: str) -> list[tuple[str, str]]:
    if _KEYWORD.sub("", text):
        raise _refusal("its address is malformed. Put quotes around a password that has spaces or symbols")
    return [(name, _unescaped("".join(values))) for name, *values in _KEYWORD.findall(text)]


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _known(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """The options that have a value, under their usual names."""
    for name, _ in pairs:
        # The server would refuse it too, but only after a connection less safe than the one asked for.
        if name not in _KNOWN and _SECURITY_OPTION.match(name):
            raise _refusal(f"papayya does not know the option {name[:40]!r}. Correct or remove it")
    return {_ALIASES.get(name, name): value for name, value in pairs if value}


def _from_service(name: str | None) -> dict[str, str]:
    if name is None:
        return {}
    path = os.environ.get("PGSERVICEFILE") or Path.home() / ".pg_service.conf"
    services = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):  # The error would quote the file's lines.
        services.read(path)
        if services.has_section(name):
            return _known(services.items(name))
    raise _refusal(f"the service {name!r} cannot be read from {path}. Correct that file, or PGSERVICEFILE")


def _hosts(options: dict[str, str]) -> list[str]:
    """Each host, with its port if it is a TCP host that has one. An empty host is the driver's default."""
    if "host" in options and options.get("hostaddr", options["host"]) != options["host"]:
        raise _refusal("papayya cannot honour both host and hostaddr. Remove one of them")
    names = options.get("host", options.get("hostaddr", "")).split(",")
    ports = options.get("port", "").split(",")
    if len(ports) not in (1, len(names)):
        raise _refusal("its address needs one port, or a port for each host")
    hosts = []
    for name, usual_port in zip(names, ports * len(names), strict=False):
        is_bare_ipv6 = name.count(":") > 1 and re.fullmatch(r"[\da-f:.]+", name, re.I)
        match = _HOST.fullmatch(f"[{name}]" if is_bare_ipv6 else name)
        port = match and (match[2] or usual_port)
        if not match or (port and not (port.isdecimal() and 0 < int(port) < 65536)):
            raise _refusal(f"{_MALFORMED}, and check the host and the port")
        host = match[1] or ("localhost" if match[2] else "")
        hosts.append(f"{host}:{port}" if port and _is_tcp(host) else host)
    return hosts


def _is_tcp(host: str) -> bool:
    return host != "" and not host.startswith("/")


def _place(host: str, options: dict[str, str]) -> dict[str, str]:
    """The options that tell asyncpg where a host is."""
    place = {"host": host, "port": "" if _is_tcp(host) else options.get("port", "").partition(",")[0]}
    return {name: value for name, value in place.items() if value}


def _ssl_mode(options: dict[str, str], given: dict[str, str], *, binds_channel: bool) -> str:
    """Combine the options that ask for TLS into one `sslmode`. The strictest of them wins."""
    mode = _choice(options, "sslmode", (*_SSL_MODES, "no-verify"))
    mode = "require" if mode == "no-verify" else mode
    needs: dict[str, str] = {}
    if said := _choice(options, "ssl", (*_SSL_MODES, "true", "1", "false", "0")):
        meant = {"true": "require", "1": "require", "false": "disable", "0": "disable"}.get(said, said)
        if meant in _SSL_MODES[3:]:
            needs[f"ssl={said}"] = meant
        mode = mode or meant
    if _choice(options, "sslaccept", ("strict", "accept_invalid_certs")) == "strict":
        needs["sslaccept=strict"] = "verify-full"
    if options.get("sslrootcert") == "system" and (mode != "disable" or "sslrootcert" in given):
        needs["sslrootcert=system"] = "verify-full"
    if binds_channel:
        needs["channel_binding=require"] = "require"
    if mode != "disable" and any(name in given for name in _FILES):
        needs["a certificate"] = "require"  # Otherwise asyncpg would not check it, or might not use it.
    if needs and mode == "disable":
        raise _refusal(f"{next(iter(needs))} needs TLS, which its address also disables. Remove one of them")
    return max([mode or "prefer", *needs.values()], key=_SSL_MODES.index)


def _settle_tls(options: dict[str, str], mode: str) -> None:
    """Put the mode and the certificates' paths in the form that asyncpg needs."""
    options["sslmode"] = mode
    has_root = "sslrootcert" in options or _is_file("~/.postgresql/root.crt")
    if mode == "verify-full" and (options.get("sslrootcert") == "system" or not has_root):
        options["sslrootcert"] = ssl.get_default_verify_paths().cafile or ""
        has_root = bool(options["sslrootcert"])
    if mode.startswith("verify") and not has_root:
        raise _refusal(f"sslmode={mode} needs the certificate authority's file. Give it as sslrootcert")
    if "sslcrl" in options and mode == "require" and not has_root:
        raise _refusal("sslcrl needs the certificate authority's file. Give it as sslrootcert")
    for name in _FILES:
        if name in options and mode in _SSL_MODES[3:]:
            if not _is_file(options[name]):
                raise _refusal(f"there is no file {options[name]}. Correct {name}")
            options[name] = str(Path(options[name]).expanduser().absolute())


def _is_file(path: str) -> bool:
    with contextlib.suppress(RuntimeError, OSError):  # There may be no home folder.
        return Path(path).expanduser().is_file()
    return False


def _server_settings(options: dict[str, str]) -> tuple[str, dict[str, str]]:
    """Return what `options` has for a proxy, and all the settings for the server."""
    settings, routing = {}, []
    words = map(_unescaped, re.findall(r"(?:\\.|\S)+", options.get("options", "")))
    for word in words:
        if word.startswith(("-c", "--")):
            name, equals, value = (word[2:] or next(words, "")).partition("=")
            if not equals:
                raise _refusal("a setting in options has no value. Write each as -c name=value")
            settings[name.replace("-", "_").lower()] = value
        else:
            routing.append(word)
    if "schema" in options:
        settings["search_path"] = '"{}"'.format(options["schema"].replace('"', '""'))
    return " ".join(routing), settings | {name: options[name] for name in options if name not in _KNOWN}


def _choice(options: dict[str, str], name: str, allowed: tuple[str, ...]) -> str | None:
    if name not in options:
        return None
    if (choice := options[name].lower()) not in allowed:
        raise _refusal(f"{name} must be one of {', '.join(allowed)}")
    return choice


def _number(options: dict[str, str], name: str, default: float) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text := options.get(name, str(default))):
        raise _refusal(f"{name} must be a number, 0 or more")
    return float(text)
