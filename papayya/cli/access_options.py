"""The options with which `papayya serve` and `papayya ui` find out who is calling."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from papayya.cli import app_loader
from papayya.errors import InputError, UserError

if TYPE_CHECKING:
    from papayya.serve.people import Authenticate


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


Auth = Annotated[str | None, _option("APP:NAME", "An authentication hook, such as auth.py:authenticate.")]
UserHeader = Annotated[str | None, _option("HEADER", "The header in which a proxy names the person.")]
GroupsHeader = Annotated[str | None, _option("HEADER", "The header in which it lists their groups.")]
Grants = Annotated[
    list[str] | None, _option("ROLE=WHO", "Give a role to a person, to group:NAME or to *. Repeat it.")
]
Proxies = Annotated[
    list[str] | None, _option("ADDRESS", "The proxy's IP address or network. Default: this machine.")
]
SignOutUrl = Annotated[str | None, _option("URL", "Where the hook's or the proxy's people sign out.")]


def hook_from(
    auth: str | None,
    user_header: str | None,
    groups_header: str | None,
    grants: list[str] | None,
    proxies: list[str] | None,
) -> "Authenticate | None":
    """The authentication hook that the options describe, if they describe one."""
    if user_header is None:
        if groups_header is not None or grants or proxies:
            raise BadParameter("--groups-header, --grant and --trusted-proxy need --user-header")
        return None if auth is None else _load(auth)
    if auth is not None:
        raise BadParameter("give either --auth or --user-header, not both")
    if not grants or not all("=" in each for each in grants):
        raise BadParameter("--user-header needs a --grant ROLE=WHO, such as approver=ann@example.com")
    from papayya.serve import TrustedProxy  # It needs the `serve` extra.

    roles: dict[Any, list[str]] = {}
    for role, _, who in (each.partition("=") for each in grants):
        roles.setdefault(role.strip(), []).append(who.strip())
    addresses: dict[str, Any] = {"addresses": proxies} if proxies else {}
    try:
        return TrustedProxy(user_header, roles=roles, groups_header=groups_header, **addresses)
    except UserError as error:
        raise BadParameter(str(error)) from None


def key_beside(hook: "Authenticate | None", *, no_auth: bool) -> str | None:
    """The key in `PAPAYYA_API_KEY`. With a hook it is optional."""
    from papayya.serve import MissingAPIKey, resolve_api_key

    try:
        return resolve_api_key(no_auth=no_auth and hook is None)
    except MissingAPIKey:
        if hook is None:
            raise
        return None


def summary(hook: "Authenticate | None", key: str | None) -> str:
    """How people get in, for the lines that a command prints when it is ready."""
    also = ", or with PAPAYYA_API_KEY as an operator" if key else ""
    return f"by role{also}" if hook else ""


def _load(auth: str) -> "Authenticate":
    target, _, name = auth.rpartition(":")
    if not (target and name.isidentifier()):
        raise BadParameter("--auth takes a file or a module, and a name in it, such as auth.py:authenticate")
    hook: Authenticate | None = getattr(app_loader.import_target(target, "defines the hook"), name, None)
    if not callable(hook):
        raise InputError(
            f"{target} has no function {name!r}. Give --auth the name of its authentication hook."
        )
    return hook
