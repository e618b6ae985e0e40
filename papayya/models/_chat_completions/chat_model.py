"""A model behind any chat-completions endpoint."""

import collections
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from papayya.errors import UserError, message_of
from papayya.models._chat_completions.chat_replies import ChatReader
from papayya.models._chat_completions.chat_requests import Quirk, quirks_shown_by, write_body
from papayya.models._wire.stream_assembly import BrokenReply, collect
from papayya.models.interface import ModelRequest, ModelResponse, StreamDelta
from papayya.models.provider_errors import status_of

if TYPE_CHECKING:
    import openai

_quirks: dict[tuple[str, str], set[Quirk]] = collections.defaultdict(set)
"""What each server has refused, by address and model, so that it is asked wrongly only once."""


class OpenAICompatibleModel:
    """The model of that name at the client's address. papayya does the retrying, so the client's is off."""

    def __init__(self, model: str, client: "openai.AsyncOpenAI") -> None:
        import openai

        if not isinstance(model, str) or not isinstance(client, openai.AsyncOpenAI):
            raise UserError("OpenAICompatibleModel takes a model's name and an openai.AsyncOpenAI client.")
        self.model = model
        self._client = client.with_options(max_retries=0) if client.max_retries else client
        self._server = client.base_url.host

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        return await collect(self._deltas(request, stream=False))

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamDelta, None]:
        return self._deltas(request, stream=True)

    async def _deltas(self, request: ModelRequest, *, stream: bool) -> AsyncGenerator[StreamDelta, None]:
        import openai

        reader = ChatReader(self._server)
        raw = await self._send(request, stream)
        async with contextlib.aclosing(raw.http_response) as response:
            try:
                # A server may ignore `stream`, and a proxy may mislabel what it passes on.
                if not stream or "json" in response.headers.get("content-type", ""):
                    body = await response.aread()
                    is_whole = not body.lstrip().startswith((b"data:", b"event:", b":"))
                else:
                    is_whole = False
                if is_whole:
                    for delta in reader.read(json.loads(body.decode("utf-8-sig", "replace")), whole=True):
                        yield delta
                else:
                    chunks = openai.AsyncStream(cast_to=object, response=response, client=self._client)
                    async with chunks:
                        async for chunk in chunks:
                            for delta in reader.read(chunk, whole=False):
                                yield delta
            except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
                shown = getattr(error, "doc", "")[:200]
                raise BrokenReply(f"the reply is not JSON, so check the base URL: {shown!r}") from error
        for delta in reader.finish():
            yield delta

    async def _send(self, request: ModelRequest, stream: bool) -> Any:
        """A refusal that shows a known quirk costs nothing, and a request that suits follows at once."""
        known = _quirks[str(self._client.base_url), self.model]
        quirks = set(known)
        body = write_body(request, self.model, self._server, quirks, stream)
        while True:
            try:
                # In `extra_body` it skips the SDK's walk over every message, which is slow.
                raw = await self._client.chat.completions.with_raw_response.create(
                    model=self.model, messages=[], stream=stream, extra_body=body
                )
            except Exception as error:
                shown = quirks_shown_by(message_of(error)) if status_of(error) in (400, 422, 500) else []
                for quirk in shown:
                    if (
                        other := write_body(request, self.model, self._server, quirks | {quirk}, stream)
                    ) != body:
                        break
                else:
                    raise
                quirks, body = quirks | {quirk}, other
            else:
                known |= quirks
                return raw
