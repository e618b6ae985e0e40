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
    from openai import AsyncOpenAI
else:
    AsyncOpenAI = Any  # The SDK is slow to import, and the annotation must still be resolvable.

_quirks: dict[tuple[str, str], set[Quirk]] = collections.defaultdict(set)
"""The quirks that each server has shown, by address and model, so that each causes only one refusal."""

_EVENT_STARTS = (b"data:", b"event:", b":")


class OpenAICompatibleModel:
    """A model on any server that speaks OpenAI's chat-completions protocol, through your own client.

    Example:
        ```python
        client = openai.AsyncOpenAI(base_url="http://localhost:11434/v1", api_key="none")
        agent = Support(model=OpenAICompatibleModel("qwen3:8b", client))
        ```

    Args:
        model: The server's name for the model.
        client: An `openai.AsyncOpenAI`. Its own retries are not used, since papayya does the retrying.

    Raises:
        UserError: An argument has the wrong type.
    """

    def __init__(self, model: str, client: AsyncOpenAI) -> None:
        import openai

        if not isinstance(model, str) or not isinstance(client, openai.AsyncOpenAI):
            raise UserError("OpenAICompatibleModel takes a model's name and an openai.AsyncOpenAI client.")
        self.model = model
        self._client = client.with_options(max_retries=0) if client.max_retries else client
        self._server = client.base_url.host

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        """Make one call, and return the whole response."""
        return await collect(self._deltas(request, stream=False))

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamDelta, None]:
        """Make one call, and yield the response's text as it arrives. Tool calls are yielded at the end."""
        return self._deltas(request, stream=True)

    async def _deltas(self, request: ModelRequest, *, stream: bool) -> AsyncGenerator[StreamDelta, None]:
        import openai

        reader = ChatReader(self._server)
        raw = await self._send(request, stream)
        async with contextlib.aclosing(raw.http_response) as response:
            try:
                # A server may ignore `stream`, and a proxy may mislabel what it passes on.
                may_be_whole = not stream or "json" in response.headers.get("content-type", "")
                if may_be_whole and not (body := await response.aread()).lstrip().startswith(_EVENT_STARTS):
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
        """Send the request. If a refusal shows a known quirk, adapt the request and send it again at once."""
        known = _quirks[str(self._client.base_url), self.model]
        quirks = set(known)
        body = write_body(request, self.model, self._server, quirks, stream)
        while True:
            try:
                # Passing the body as `extra_body` skips the SDK's slow walk over every message.
                raw = await self._client.chat.completions.with_raw_response.create(
                    model=self.model, messages=[], stream=stream, extra_body=body
                )
            except Exception as error:
                shown = quirks_shown_by(message_of(error)) if status_of(error) in (400, 422, 500) else []
                for quirk in shown:
                    adapted = write_body(request, self.model, self._server, quirks | {quirk}, stream)
                    if adapted != body:
                        break
                else:
                    raise
                quirks, body = quirks | {quirk}, adapted
            else:
                known |= quirks
                return raw
