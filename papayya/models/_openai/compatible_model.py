"""A model behind OpenAI's endpoint, or behind any server that speaks one of its protocols."""

import collections
import contextlib
import json
import re
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, Literal

from papayya.errors import UserError
from papayya.models import provider_errors
from papayya.models._openai import chat_requests, responses_requests
from papayya.models._openai.chat_replies import ChatReader
from papayya.models._openai.quirks import SCHEMA_QUIRKS, Quirk, quirks_shown_by
from papayya.models._openai.responses_replies import ResponsesReader
from papayya.models._wire import attachments
from papayya.models._wire.payloads import payloads
from papayya.models._wire.stream_assembly import collect
from papayya.models.interface import TRY_SECONDS, ModelRequest, ModelResponse, StreamDelta

if TYPE_CHECKING:
    from openai import AsyncOpenAI
else:
    AsyncOpenAI = Any  # The SDK is slow to import, and the annotation must still be resolvable.

Api = Literal["chat", "responses"]

_ONLY_RESPONSES = re.compile(r"(o\d|gpt-\d[\d.]*)-pro|(gpt-.*-)?codex|o\d.*-deep-research|computer-use")
_ONLY_CHAT = re.compile(r"search-(preview|api)|audio")
_GPT_VERSION = re.compile(r"gpt-(\d)(?:\.(\d+))?(?!\d)")
_USE_RESPONSES = re.compile(r"v1/responses|responses api", re.I)

_quirks: dict[tuple[str, ...], set[Quirk]] = collections.defaultdict(set)
"""The quirks that each server has shown, by address, model and protocol, so that each causes one refusal.

Those of an output schema are kept under that schema too.
"""
_apis: dict[tuple[str, str], Api] = {}
"""The protocol that a server has shown that it needs, by address and model."""


class OpenAICompatibleModel:
    """A model on any server that speaks one of OpenAI's protocols, through your own client.

    Example:
        ```python
        client = openai.AsyncOpenAI(base_url="http://localhost:11434/v1", api_key="none")
        agent = Support(model=OpenAICompatibleModel("qwen3:8b", client))
        ```

    Args:
        model: The server's name for the model.
        client: An `openai.AsyncOpenAI`. Its own retries are not used, since papayya does the retrying.
        api: `"chat"` for chat completions, or `"responses"` for the Responses API. By default, Responses
            is used at OpenAI's own endpoint and for a request that needs it, and chat completions otherwise.

    Raises:
        UserError: An argument has the wrong type.
    """

    def __init__(self, model: str, client: AsyncOpenAI, *, api: Api | None = None) -> None:
        import openai

        if not isinstance(model, str) or not isinstance(client, openai.AsyncOpenAI):
            raise UserError("OpenAICompatibleModel takes a model's name and an openai.AsyncOpenAI client.")
        if api not in (None, "chat", "responses"):
            raise UserError(f"api takes 'chat', 'responses' or None, not {api!r}.")
        if client.timeout == openai.DEFAULT_TIMEOUT:
            client = client.with_options(timeout=openai.Timeout(TRY_SECONDS, connect=5))
        self.model, self._api = model, api
        self._client = client.with_options(max_retries=0) if client.max_retries else client
        self._server, self._key = client.base_url.host, (str(client.base_url), model)

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        """Make one call, and return the whole response."""
        return await collect(self._deltas(request, stream=False))

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamDelta, None]:
        """Make one call, and yield the response's text as it arrives. Tool calls are yielded at the end."""
        return self._deltas(request, stream=True)

    async def _deltas(self, request: ModelRequest, *, stream: bool) -> AsyncGenerator[StreamDelta, None]:
        api = self._api or _apis.get(self._key) or self._likely_api(request)
        try:
            response = await self._send(api, request, stream)
        except Exception as error:
            if self._api or not _needs_other_api(api, error):
                raise
            api = "chat" if api == "responses" else "responses"
            try:
                response = await self._send(api, request, stream)
            except Exception as second:
                raise (error if _needs_other_api(api, second) else second) from None
            _apis[self._key] = api
        reader = ChatReader(self._server) if api == "chat" else ResponsesReader(self._server, self.model)
        async with contextlib.aclosing(payloads(response, stream=stream)) as pieces:
            async for payload, whole in pieces:
                for delta in reader.read(payload, whole=whole):
                    yield delta
        for delta in reader.finish():
            yield delta

    def _likely_api(self, request: ModelRequest) -> Api:
        name, settings = self.model.lower().rpartition("/")[2], request.model_settings
        if _ONLY_RESPONSES.match(name):
            return "responses"
        if f".{self._server}".endswith(".api.openai.com"):
            return "chat" if _ONLY_CHAT.search(name) else "responses"
        found = _GPT_VERSION.match(name)
        version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
        # Chat completions refuse tools together with reasoning, which is on by default from GPT-5.6.
        reasons = version >= (5, 6) or (version >= (5, 4) and settings.reasoning_effort not in (None, "none"))
        return (
            "responses" if reasons and (request.tools or "tools" in (settings.extra_body or ())) else "chat"
        )

    async def _send(self, api: Api, request: ModelRequest, stream: bool) -> Any:
        """Send the request. If a refusal shows a known quirk, adapt the request and send it again at once."""
        write = chat_requests.write_body if api == "chat" else responses_requests.write_body
        of_server, of_schema = _quirks[*self._key, api], (*self._key, api, json.dumps(request.output_schema))
        quirks = of_server | _quirks.get(of_schema, set())
        request = attachments.left_out_of(request) if api == "chat" else request
        body = write(request, self.model, self._server, quirks, stream)
        while True:
            try:
                response = await self._post(api, body, stream, request.model_settings.extra_headers)
            except Exception as error:
                is_refusal = provider_errors.status_of(error) in (400, 404, 422, 500)
                for quirk in quirks_shown_by(provider_errors.explanation_of(error)) if is_refusal else ():
                    adapted = write(request, self.model, self._server, quirks | {quirk}, stream)
                    if adapted != body:
                        break
                else:
                    # A file may be damaged or too large, or there may be too many. Send only markers.
                    is_bad_request = provider_errors.status_of(error) in (400, 413, 422)
                    if is_bad_request and attachments.any_in(request.input):
                        return await self._send(api, attachments.left_out_of(request), stream)
                    raise
                quirks, body = quirks | {quirk}, adapted
            else:
                # Reasoning that was refused belongs to one conversation.
                of_server |= quirks - SCHEMA_QUIRKS - {Quirk.NO_EARLIER_REASONING}
                if quirks & SCHEMA_QUIRKS:
                    _quirks[of_schema] = quirks & SCHEMA_QUIRKS
                return response

    async def _post(
        self, api: Api, body: dict[str, Any], stream: bool, headers: dict[str, str] | None
    ) -> Any:
        # Passing the body as `extra_body` skips the SDK's slow walk over every message.
        options: Any = {"model": self.model, "stream": stream, "extra_body": body, "extra_headers": headers}
        if api == "responses":
            return (await self._client.responses.with_raw_response.create(**options)).http_response
        return (
            await self._client.chat.completions.with_raw_response.create(messages=[], **options)
        ).http_response


def _needs_other_api(api: Api, error: Exception) -> bool:
    """Whether the server lacks the Responses API, or has refused chat completions in favour of it."""
    status, text = provider_errors.status_of(error), provider_errors.explanation_of(error)
    if api == "chat":
        return status in (400, 404) and _USE_RESPONSES.search(text) is not None
    return status in (404, 405, 501) and "model_not_found" not in text
