"""Where a request goes if it is sent in a batch, and the credentials for that place.

An address is stored in the ledger, so it holds only a digest of its key. The key itself stays in the memory
of each process that has seen a request with it, and is otherwise looked for in the environment.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from papayya._redaction import credentials

_OPERATIONS = re.compile(r"(.*?)(/chat/completions|/completions|/responses|/embeddings|/messages)")
_STORED_HEADERS = ("openai-organization", "openai-project", "anthropic-version", "anthropic-beta")
_OF_ONE_REQUEST = re.compile("content-|accept|host$|connection$|transfer-|idempotency|x-stainless|trace")
_LIVE_ONLY = ("stream", "stream_options", "service_tier", "speed", "background")

_known_headers: dict[str, dict[str, str]] = {}
"""By the id of the address."""


@dataclass(frozen=True, kw_only=True)
class BatchAddress:
    """Requests that have the same address can go in the same batch."""

    api: Literal["openai", "anthropic"]
    base_url: str
    operation: str
    """The end of the request's path, such as `/chat/completions`."""
    model: str | None
    """OpenAI takes only one model in a batch."""
    headers: dict[str, str]
    key_header: str | None
    key_digest: str

    @classmethod
    def of(cls, endpoint: str, model: str | None, headers: Mapping[str, str]) -> Self | None:
        """Returns `None` if no batch API takes such a request. Header names must be in lower case."""
        if (parts := _OPERATIONS.fullmatch(endpoint)) is None:
            return None
        names = sorted(name for name in headers if credentials.SECRET_NAME.search(name) and name != "cookie")
        is_anthropic = parts[2] == "/messages"
        return cls(
            api="anthropic" if is_anthropic else "openai",
            base_url=parts[1],
            operation=parts[2],
            model=None if is_anthropic else model,
            headers={name: headers[name] for name in _STORED_HEADERS if name in headers},
            key_header=next(iter(names), None),
            key_digest=_digest([parts[1], *(headers[name] for name in names)]),
        )

    @property
    def id(self) -> str:
        return _digest(asdict(self))

    def to_stored(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_stored(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def find_headers(self) -> dict[str, str] | None:
        """The headers to send, or `None` if this process does not have the key."""
        if self.key_header is None or self.id in _known_headers:
            return _known_headers.get(self.id, self.headers)
        keys = (os.environ[name].strip() for name in os.environ if credentials.SECRET_NAME.search(name))
        for value in (each for key in keys for each in (key, f"Bearer {key}")):
            if _digest([self.base_url, value]) == self.key_digest:
                return {**self.headers, self.key_header: value}
        return None


def remember_headers(address_id: str, headers: Mapping[str, str]) -> None:
    """Keep the headers of a request, so that this process can send its batch."""
    _known_headers[address_id] = {n: value for n, value in headers.items() if not _OF_ONE_REQUEST.match(n)}


def body_for_batch(body: Mapping[str, Any]) -> str:
    """The request's body as one line of JSON, without the options that only a live request may have."""
    return json.dumps(
        {name: part for name, part in body.items() if name not in _LIVE_ONLY}, separators=(",", ":")
    )


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
