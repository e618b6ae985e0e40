"""Reads a Postgres address, in the forms that managed services and other tools hand out.

Every option is applied, refused, or known to make no difference. No error quotes a password.
"""

import configparser
import contextlib
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, unquote_plus, urlencode

from papayya.errors import SetupError

_URL = re.compile(r"(?P<jdbc>jdbc:)?postgres(?:ql)?(?:\+\w+)?://(?P<rest>.+)", re.I | re.S)
_LIBPQ_PAIR = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^\\'])*)'|((?:\\.|[^\s\\'])*))(?:\s+|$)")
_DOTNET_PAIR = re.compile(r"""([\w ]+?)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^;]*?))\s*(?:;\s*|$)""")
_HOST = re.compile(r"(/.+|\[[^\]]+\]|[^:\[\]/\s]*)(?::(\d*))?")
_MALFORMED = "its address is malformed. Percent-encode any symbols in the password, such as / ? & and %"

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_FOR_DRIVER = (
    *("user", "dbname", "passfile", "target_session_attrs", "krbsrvname", "gsslib", "sslmode", *_FILES),
    *("sslpassword", "sslnegotiation", "ssl_min_protocol_version", "ssl_max_protocol_version"),
)
_SERVER_SETTINGS = (
    *("search_path", "role", "timezone", "jit", "work_mem", "synchronous_commit", "statement_timeout"),
    *("lock_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout", "plan_cache_mode"),
)
_INTERPRETED = (
    *("host", "hostaddr", "port", "password", "service", "options", "application_name", "schema"),
    *("pgbouncer", "connect_timeout", "command_timeout", "connection_limit", "statement_cache_size"),
    *("ssl", "sslaccept", "sslfactory", "trust_server_certificate", "channel_binding", "gssencmode"),
)
# These tune another driver or label the address. Keepalives are always on.
_WITHOUT_EFFECT = (
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_keep_alive"),
    *("tcp_user_timeout", "pool_timeout", "pooling", "client_encoding", "fallback_application_name"),
    *("re_write_batched_inserts", "sslcompression", "uselibpqcompat", "supa", "workaround"),
)
_ALIASES = {
    **dict.fromkeys(("server", "unix_sock"), "host"),
    **dict.fromkeys(("username", "user_id"), "user"),
    **dict.fromkeys(("timeout", "login_timeout"), "connect_timeout"),
    **dict.fromkeys(("prepared_statement_cache_size", "prepare_threshold"), "statement_cache_size"),
    "database": "dbname",
    "current_schema": "search_path",
    "socket_timeout": "command_timeout",
    "root_certificate": "sslrootcert",
}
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


def _squash(name: str) -> str:
    """The same text for `connect_timeout`, `connectTimeout` and `Connect Timeout`."""
    return re.sub(r"[_ -]", "", name).lower()


_NAMES = {
    **{_squash(name): name for name in (*_FOR_DRIVER, *_SERVER_SETTINGS, *_INTERPRETED, *_WITHOUT_EFFECT)},
    **{_squash(alias): name for alias, name in _ALIASES.items()},
}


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
    first_name, equals, _ = text.strip().partition("=")
    return bool(_URL.fullmatch(text.strip()) or (equals and _squash(first_name) in _NAMES))


def parse(text: str) -> Address:
    """Read a URL, or a list of `name=value`. Raises `SetupError` for anything that cannot be honoured."""
    url = _URL.fullmatch(text := text.strip())
    given = _known(_url_pairs(url["rest"]) if url else _keyword_pairs(text))
    environment = {name: value for key, name in _VARIABLES.items() if (value := os.environ.get(key))}
    given = _from_service((environment | given).get("service")) | given
    options = environment | given
    is_jdbc = bool(url and url["jdbc"])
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
    _settle_tls(options, _ssl_mode(options, given, is_jdbc=is_jdbc, binds_channel=binds_channel))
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
        is_pooled=bool(_flag(options, "pgbouncer")) or options.get("statement_cache_size") == "0",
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
    pairs = [each.partition("=") for each in query.split("&") if each]
    # A later @ shows that the password had a / or a ? in it, so that what follows may be part of it.
    has_stray_at = any("@" in name + value and _squash(name) not in _NAMES for name, _, value in pairs)
    if "@" in database or has_stray_at or not all(equals for _, equals, _ in pairs):
        raise _refusal(_MALFORMED)
    # SQLAlchemy repeats `host` for each host. Prisma gives a socket as `host`, after a made-up `localhost`.
    hosts = ",".join(value for name, _, value in pairs if name == "host") or hosts
    parts = {"host": hosts, "dbname": database, "user": user}
    return [
        *((name, unquote(value)) for name, value in parts.items()),
        *((unquote_plus(name), unquote_plus(value)) for name, _, value in pairs if name != "host"),
        *([("password", unquote(password))] if password else []),
    ]


def _keyword_pairs(text: str) -> list[tuple[str, str]]:
    """Read libpq's `host=h dbname=d`, or .NET's `Server=h;Database=d`."""
    is_dotnet = bool(re.match(r"[\w ]+=[^;=]*;", text))
    pattern = _DOTNET_PAIR if is_dotnet else _LIBPQ_PAIR
    if pattern.sub("", text):
        raise _refusal("its address is malformed. Put quotes around a password that has spaces or symbols")
    pairs = [(name, "".join(values)) for name, *values in pattern.findall(text)]
    return pairs if is_dotnet else [(name, re.sub(r"\\(.)", r"\1", value)) for name, value in pairs]


def _known(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """The options that have a value, under their usual names."""
    options: dict[str, str] = {}
    for given, value in pairs:
        if (name := _NAMES.get(_squash(given))) is None:
            follows_password = "password" in options or "sslpassword" in options
            which = "an option, after the password," if follows_password else f"the option {given[:40]!r},"
            raise _refusal(
                f"its address has {which} that papayya does not know or cannot honour. Correct or remove "
                "it. A setting of the server's goes in options=-c name=value"
            )
        if value:
            options[name] = value
    return options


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


def _ssl_mode(options: dict[str, str], given: dict[str, str], *, is_jdbc: bool, binds_channel: bool) -> str:
    """Combine the options that ask for TLS, in their several dialects, into one `sslmode`."""
    if _squash(options.get("sslmode", "")) == "noverify":
        options["sslmode"] = "require"
    mode = _choice(options, "sslmode", _SSL_MODES)
    needs: dict[str, str] = {}
    if "ssl" in options:
        # For JDBC, `ssl=true` alone checks the certificate. For libpq it does not.
        checks = is_jdbc and not mode and not options.get("sslfactory", "").endswith("NonValidatingFactory")
        meanings = {"true": "verify-full" if checks else "require", "false": "disable"}
        said = _choice(options, "ssl", (*_SSL_MODES, "true", "1", "false", "0")) or ""
        said = {"1": "true", "0": "false"}.get(said, said)
        if (meant := meanings.get(said, said)) in _SSL_MODES[3:]:
            needs[f"ssl={said}"] = meant
        mode = mode or (None if needs else meant)
    if _choice(options, "sslaccept", ("strict", "accept_invalid_certs")) == "strict":
        needs["sslaccept=strict"] = "verify-full"
    if options.get("sslfactory", "").endswith("DefaultJavaSSLFactory"):
        needs["sslfactory"] = "verify-full"
    if _flag(options, "trust_server_certificate") is False and mode == "require":
        needs["Trust Server Certificate=false"] = "verify-full"
    if options.get("sslrootcert") == "system" and (mode != "disable" or "sslrootcert" in given):
        needs["sslrootcert=system"] = "verify-full"
    if binds_channel:
        needs["channel_binding=require"] = "require"
    if mode != "disable" and any(name in given for name in _FILES):
        needs["a certificate"] = "require"  # Otherwise asyncpg would not check it, or might not use it.
    if not re.fullmatch(r"(org\.postgresql\.ssl\.\w+)?", options.get("sslfactory", "")):
        raise _refusal("papayya cannot honour a Java class as sslfactory. Use sslmode and sslrootcert")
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
    words = iter(
        re.sub(r"\\(.)", r"\1", word) for word in re.findall(r"(?:\\.|\S)+", options.get("options", ""))
    )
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
    return " ".join(routing), settings | {name: options[name] for name in _SERVER_SETTINGS if name in options}


def _choice(options: dict[str, str], name: str, allowed: tuple[str, ...]) -> str | None:
    if name not in options:
        return None
    if choice := next((each for each in allowed if _squash(each) == _squash(options[name])), None):
        return choice
    raise _refusal(f"{name} must be one of {', '.join(allowed)}")


def _flag(options: dict[str, str], name: str) -> bool | None:
    choice = _choice(options, name, ("true", "1", "false", "0"))
    return None if choice is None else choice in ("true", "1")


def _number(options: dict[str, str], name: str, default: float) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", text := options.get(name, str(default))):
        raise _refusal(f"{name} must be a number, 0 or more")
    return float(text)
