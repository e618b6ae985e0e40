"""Finds the provider of a model from its name, and connects to that provider."""

import contextlib
import functools
import os
import re
from collections.abc import AsyncGenerator
from typing import Any

from papayya._util.threads import io_loop
from papayya.errors import UserError
from papayya.models._anthropic.messages_model import AnthropicModel
from papayya.models._openai.compatible_model import OpenAICompatibleModel
from papayya.models._provider_names import APIS, resolve
from papayya.models.interface import TRY_SECONDS, Model, ModelRequest, ModelResponse, StreamDelta


def check_model_name(name: str) -> None:
    """Check that papayya can tell from a model's name which provider serves it.

    The name must start with a known prefix, as `gpt-6-luna` and `claude-haiku-5-5` do, or have the form
    `provider:model`. No request is made.

    Raises:
        UserError: The name identifies no provider.
    """
    try:
        resolve(name)
    except ValueError as error:
        raise UserError(str(error)) from None


def name_of(model: object) -> str:
    """The name that spans and prices use for a model, which may be a string or a `Model`."""
    name = model if isinstance(model, str) else getattr(model, "model", None)
    return name if isinstance(name, str) else type(model).__name__


def provider_of(model: object) -> str | None:
    """The provider whose API a model is called through, or `None` for a model of the user's own."""
    if isinstance(model, NamedModel):
        return model.provider.name
    return "openai" if isinstance(model, OpenAICompatibleModel) else None


def accepts_attachments(model: Model) -> bool:
    """Whether the model can be sent images and PDF files in a tool's result.

    Claude can, and so can OpenAI's own models through the Responses API. Chat completions allow only text
    there, and other servers that speak these protocols may ignore such files silently.
    """
    name = name_of(model).lower()
    if _speaks_anthropic(model):
        return "claude" in name
    return is_built_in(model) and re.search(r"(^|[:/])(gpt-(4o|4\.1|[5-9])|o[3-9])", name) is not None


def _speaks_anthropic(model: object) -> bool:
    return isinstance(model, NamedModel) and model.provider.name == "anthropic"


def is_built_in(model: object) -> bool:
    return isinstance(model, NamedModel | OpenAICompatibleModel)


def models_in(setting: Any) -> list[Any]:
    """The entries of an agent's `model`: its first choice, and then its fallbacks."""
    return list(setting) if isinstance(setting, list | tuple) else [setting]


class NamedModel:
    """A model that was given by name. All its calls are made on one event loop, to share connections."""

    def __init__(self, name: str) -> None:
        self.provider, self.model = resolve(name)
        self._name = name

    async def get_response(self, request: ModelRequest) -> ModelResponse:
        async def ask() -> ModelResponse:
            return await (await self.connect()).get_response(request)

        return await io_loop().call(ask(), with_context=True)

    def stream_response(self, request: ModelRequest) -> AsyncGenerator[StreamDelta, None]:
        async def ask() -> AsyncGenerator[StreamDelta, None]:
            async with contextlib.aclosing((await self.connect()).stream_response(request)) as deltas:
                async for delta in deltas:
                    yield delta

        return io_loop().relay(ask())

    async def connect(self) -> OpenAICompatibleModel | AnthropicModel:
        """Read the key and load the SDK. Await it only on the loop that the calls are made on."""
        variables = self.provider.variables
        base_url, key = read_endpoint(variables)
        # A local server, which is always named as provider:model, rarely wants a key.
        if not key and not (base_url and self.model != self._name):
            is_open = self.provider.name in ("meta", "deepseek", "dashscope")  # Their weights are public.
            local = f" For a local server, use 'openai:{self.model}' with OPENAI_BASE_URL." if is_open else ""
            raise UserError(f"The model {self._name!r} needs a key. Set {variables}_API_KEY.{local}")
        client = client_for(
            os.getpid(), self.provider.name, base_url or self.provider.base_url, key or "none"
        )
        if _speaks_anthropic(self):
            return AnthropicModel(self.model, client)
        return OpenAICompatibleModel(self.model, client, api=APIS.get(self._name.partition(":")[0].lower()))


def read_endpoint(variables: str) -> tuple[str, str]:
    """The base URL and the key in the environment variables with this prefix. Either may be empty."""
    base_url, key = (os.environ.get(f"{variables}_{part}", "").strip() for part in ("BASE_URL", "API_KEY"))
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variables}_API_KEY holds a character that no key has. Copy the key again.")
    if base_url and not base_url.lower().startswith(("http://", "https://")):
        raise UserError(f"{variables}_BASE_URL must start with http:// or https://.")
    return base_url, key


@functools.cache
def client_for(pid: int, provider: str, base_url: str, key: str) -> Any:
    """The shared SDK client for a provider's address and key. `pid` gives a forked child its own."""
    import httpx2

    timeout = httpx2.Timeout(TRY_SECONDS, connect=5)
    options: dict[str, Any] = {"base_url": base_url, "api_key": key, "max_retries": 0, "timeout": timeout}
    if provider == "anthropic":
        try:
            import anthropic
        except ModuleNotFoundError:
            remedy = "Run `pip install anthropic`."
            raise UserError(f"Claude's models need the anthropic package. {remedy}") from None
        return anthropic.AsyncAnthropic(**options)
    import openai

    client = openai.AsyncOpenAI(**options)
    if provider != "openai":
        # The SDK fills these from `OPENAI_*` variables, which are meant for OpenAI alone.
        client.organization = client.project = client.admin_api_key = None
        client._custom_headers = {}
    return client
