"""The key that the server and the dashboard ask for."""

import hmac
import os

from papayya.errors import OperatorError, PapayyaError


class MissingAPIKey(PapayyaError, OperatorError):
    """A server needs a key, but the environment variable `PAPAYYA_API_KEY` is not set."""


def resolve_api_key(*, no_auth: bool) -> str | None:
    """Read the key for `create_app` from the environment variable `PAPAYYA_API_KEY`.

    Args:
        no_auth: Return `None`, which lets anyone in, whether or not the variable is set.

    Raises:
        MissingAPIKey: The variable is unset or blank, and `no_auth` is false.
    """
    if no_auth:
        return None
    if not (key := os.environ.get("PAPAYYA_API_KEY", "").strip()):
        raise MissingAPIKey(
            "PAPAYYA_API_KEY is not set. Set it to a long random text, such as `openssl rand -hex 24` gives. "
            "Or have people sign in, with --auth or --user-header. "
            "Only `papayya serve --no-auth` lets anyone in."
        )
    return key


def bearer_in(authorization: str) -> bytes | None:
    """The bearer token in an `Authorization` header, if it has one."""
    scheme, _, token = authorization.strip().partition(" ")
    return (token.strip().encode("latin-1") or None) if scheme.lower() == "bearer" else None


def is_key(given: bytes, key: str) -> bool:
    """Compare in constant time, so that the time taken reveals nothing about the key."""
    return hmac.compare_digest(given, key.encode(errors="surrogateescape"))
