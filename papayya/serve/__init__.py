"""The HTTP server, which runs agents and receives the events of triggers. It needs the `serve` extra."""

from papayya.serve._http import dependency_check  # noqa: F401  # It explains a missing FastAPI.
from papayya.serve._http.api_keys import MissingAPIKey, resolve_api_key
from papayya.serve.people import Person
from papayya.serve.routes import create_app
from papayya.serve.schemas import Decision, RunRequest
from papayya.serve.trusted_proxy import TrustedProxy

__all__ = [
    "Decision",
    "MissingAPIKey",
    "Person",
    "RunRequest",
    "TrustedProxy",
    "create_app",
    "resolve_api_key",
]
