"""One model request on its way through a transport, with the same methods for sync and async clients.

For a sync client the coroutines here block and never suspend, as those of a `Waiter` do.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import json
import re
from types import ModuleType
from typing import Any, NamedTuple, Self

from papayya import _runtime
from papayya._redaction import credentials
from papayya._serialization import digests
from papayya._util.threads import set_within
from papayya.durable._capture.loop_pools import spare_transport
from papayya.models import provider_errors
from papayya.models._protocols import chat, error_bodies, event_stream
from papayya.models._protocols.readings import Request, Unbounded, WireProtocol
from papayya.models._protocols.recognition import protocol_of
from papayya.models.interface import TRY_SECONDS
from papayya.models.provider_errors import ProviderError

is_sending = contextvars.ContextVar("papayya_sending", default=False)
"""True inside the transport. If that uses a client of its own, the request is not to be counted again."""

_DRAIN_SECONDS = 0.1
_ERROR_CHARACTERS = 20_000
_ROUTING_HEADER = re.compile(
    "model|deployment|provider|config|rout(e|ing)|tenant|backend|target|upstream|beta"
)
_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-ratelimit-reset")
_OPERATION = re.compile(r"(/(chat/)?completions|/responses(/compact)?|/messages|/embeddings|:[A-Za-z]+)$")
_PASSING_TOKEN = re.compile(r"AWS4|Bearer (eyJ|ya29\.)")
"""Matches a signature or an access token, which differs between processes that share an account."""

_without_usage: set[str] = set()
"""The endpoints that have refused to report a stream's usage."""


class Head(NamedTuple):
    """The status line and headers of a response."""

    status: int
    headers: list[tuple[str, str]]
    extensions: dict[str, Any]

    @classmethod
    def of(cls, status: int, headers: dict[str, str]) -> Self:
        return cls(status, list(headers.items()), {})

    @property
    def by_name(self) -> dict[str, str]:
        """The headers, with their names in lower case."""
        return {name.lower(): value for name, value in self.headers}

    @property
    def content_type(self) -> str:
        return self.by_name.get("content-type", "")


class HttpCall:
    """A request that has been recognised as a model's. It may be sent several times, one after another."""

    @classmethod
    def recognise(cls, library: ModuleType, transport: Any, request: Any, *, is_async: bool) -> Self | None:
        """Read a request whose body is in memory. Returns `None` if it does not ask a model."""
        parsed = event_stream.parse_json(request.content)
        body = parsed if isinstance(parsed, dict) else None
        protocol = protocol_of(request.url.path.rstrip("/"), body)
        return None if protocol is None else cls(library, transport, request, protocol, body, is_async)

    def __init__(
        self,
        library: ModuleType,
        transport: Any,
        request: Any,
        protocol: WireProtocol,
        body: dict[str, Any] | None,
        is_async: bool,
    ) -> None:
        self.library, self.protocol, self.original = library, protocol, request
        self._transport, self.body, self._is_async = transport, body, is_async
        url, content = request.url, request.content
        endpoint = f"{url.scheme}://{url.netloc.decode()}{url.path.rstrip('/')}"
        asked = Request(is_stream=True, unbounded=Unbounded.UNREADABLE)
        with contextlib.suppress(Exception):  # A request that cannot be read must still be sent.
            asked = asked if body is None else protocol.read_request(url.path.rstrip("/"), body)
        self.request = dataclasses.replace(asked, endpoint=endpoint, size=len(content))
        self.fingerprint = digests.digest(
            [endpoint, _routing(request), content.hex() if body is None else body]
        )
        self.added_usage = False
        """The request was sent with a request for usage that its caller did not make."""
        self._response: Any = None
        self._chunks: Any = None
        self._spare: Any = None

    @property
    def is_library_retry(self) -> bool:
        """Whether the SDK of OpenAI or Anthropic is sending this request again."""
        return bool(self.original.headers.get("x-stainless-retry-count", "0") != "0")

    @property
    def model_address(self) -> tuple[str, str]:
        """An id for all that shares this request's rate limits, and a name for people."""
        base = _OPERATION.sub("", self.request.endpoint or "")
        id = digests.digest([base, _credential(self.original), self.request.model])
        model = credentials.shorten(self.request.model or "the model", 100)
        return id, f"{model} at {self.original.url.netloc.decode()}"

    @property
    def silence_seconds(self) -> float:
        """How long the provider may take to send any part of the reply, even if it keeps the line busy."""
        own = (self.original.extensions.get("timeout") or {}).get("read")
        return _runtime.current().timings.request_seconds or max(own or 0, TRY_SECONDS)

    async def send(self, *, ask_for_usage: bool) -> Head:
        """Send the request, and return the head of its response. `read` then gives the body."""
        limits, longest = dict(self.original.extensions.get("timeout") or {}), self.silence_seconds
        limits |= {name: min(limits.get(name) or longest, longest) for name in ("connect", "write", "read")}
        self.original.extensions = {**self.original.extensions, "timeout": limits}
        if ask_for_usage and (altered := self._asking_for_usage()) is not None:
            self.added_usage, head = True, await self._send(altered)
            if head.status not in (400, 422):
                return head
            await self._response.aread() if self._is_async else self._response.read()
            error = self.error_of(head, self._response.content)
            if provider_errors.error_code_of(error) != "provider_bad_request":
                return head
        was_refused, self.added_usage = self.added_usage, False
        head = await self._send(self.original)
        if was_refused and head.status == 200:
            _without_usage.add(self.request.endpoint or "")
        return head

    async def pass_through(self) -> Any:
        """Send the request as if there were no capture, and return the transport's response."""
        transport = self._transport
        return (
            await transport.handle_async_request(self.original)
            if self._is_async
            else transport.handle_request(self.original)
        )

    async def read(self) -> bytes | None:
        """The next chunk of the body, decompressed, or `None` at its end."""
        if self._chunks is None:
            self._chunks = self._response.aiter_bytes() if self._is_async else self._response.iter_bytes()
        chunk: bytes | None = await anext(self._chunks, None) if self._is_async else next(self._chunks, None)
        return chunk

    async def close(self, *, drain: bool = False) -> None:
        """Close the response. With `drain`, first read its end, so that its connection can be used again."""
        spare, self._spare = self._spare, None
        try:
            await self._close_response(drain=drain)
        finally:
            if spare is not None:
                await spare.aclose()

    async def _close_response(self, *, drain: bool) -> None:
        if self._response is None:
            return
        with contextlib.suppress(Exception):
            if drain:
                async with asyncio.timeout(_DRAIN_SECONDS) if self._is_async else contextlib.nullcontext():
                    await self.read()
        response, chunks, self._response, self._chunks = self._response, self._chunks, None, None
        with contextlib.suppress(Exception):
            if chunks is not None:
                await chunks.aclose() if self._is_async else chunks.close()
            await response.aclose() if self._is_async else response.close()

    def error_of(self, head: Head, body: bytes, response: Any = None) -> ProviderError:
        """The provider's error, in a form that may be stored: it has no credential that the request had.

        `response` is what the body adds up to, if it came under status 200.
        """
        self._hide_credentials()
        text = credentials.without_secrets(body[: 4 * _ERROR_CHARACTERS].decode(errors="replace"))
        said = error_bodies.read_error(response or text)
        status = said.status if head.status == 200 else head.status
        headers = head.by_name
        kept = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
        if "location" in headers:
            kept["location"] = headers["location"].partition("?")[0]
        explanation = credentials.shorten(said.message or text, 1000)
        message = (
            f"{self.original.url.host} answered with code: {status or head.status}. {explanation}".strip()
        )
        return ProviderError(message, status, text[:_ERROR_CHARACTERS], kept, head.status)

    def scrub(self, error: BaseException) -> None:
        """Remove the request's credentials from a transport's exception, which may quote a bad header."""
        if isinstance(error, self.library.HTTPError):
            self._hide_credentials()
            error.args = tuple(
                credentials.without_secrets(a) if isinstance(a, str) else a for a in error.args
            )

    def _hide_credentials(self) -> None:
        credentials.hide_named(self.original.headers)
        credentials.hide(self.original.url.params.get("key"))

    async def _send(self, request: Any) -> Head:
        await self.close()
        with set_within(is_sending, True):
            if self._is_async:
                self._spare = spare_transport(self.library, self._transport)
                response = await (self._spare or self._transport).handle_async_request(request)
            else:
                response = self._transport.handle_request(request)
        self._response, response.request = response, self.original
        is_changed = self.added_usage or "content-encoding" in response.headers
        dropped = ("content-encoding", "content-length") if is_changed else ()
        pairs = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in response.headers.raw)
        return Head(
            response.status_code, [p for p in pairs if p[0].lower() not in dropped], response.extensions
        )

    def _asking_for_usage(self) -> Any:
        """A copy of the request that asks for the stream's usage, or `None` if it is to be sent as it is."""
        original = self.original
        is_signed = original.headers.get("authorization", "").startswith("AWS4")
        if (
            self.protocol is not chat
            or self.body is None
            or is_signed
            or self.request.endpoint in _without_usage
        ):
            return None
        # OpenRouter always reports usage, so its callers expect that chunk.
        if original.url.host.endswith("openrouter.ai") or (body := chat.asking_for_usage(self.body)) is None:
            return None
        framing = (b"content-length", b"transfer-encoding")
        headers = [pair for pair in original.headers.raw if pair[0].lower() not in framing]
        content = json.dumps(body, separators=(",", ":")).encode()
        return self.library.Request(
            "POST", original.url, headers=headers, content=content, extensions=original.extensions
        )


def _credential(request: Any) -> list[str | None]:
    names = [name for name in request.headers if credentials.SECRET_NAME.search(name) and name != "cookie"]
    keys = [
        request.headers[name] for name in sorted(names) if not _PASSING_TOKEN.match(request.headers[name])
    ]
    account = [request.headers.get(name) for name in ("openai-organization", "openai-project")]
    return [*keys, request.url.params.get("key"), *account]


def _routing(request: Any) -> list[tuple[str, str]]:
    """The query, and the headers by which gateways choose a model. Other headers differ after a restart."""
    headers = [pair for pair in request.headers.items() if _ROUTING_HEADER.search(pair[0])]
    pairs = [*request.url.params.multi_items(), *headers]
    return sorted(pair for pair in pairs if pair[0] != "key" and not credentials.SECRET_NAME.search(pair[0]))
