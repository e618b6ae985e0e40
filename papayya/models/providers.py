"""Finds the provider behind a model's name, and asks it a question."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from papayya.errors import SetupError

_REPLY_TOKENS = 1024


@dataclass(frozen=True)
class Provider:
    name: str
    prefixes: tuple[str, ...]
    variables: str
    """The start of the names of its `_API_KEY` and `_BASE_URL` variables."""
    base_url: str | None = None


PROVIDERS = (
    Provider("anthropic", ("claude",), "ANTHROPIC"),
    Provider("openai", ("gpt", "o1", "o3", "o4", "chatgpt", "codex"), "OPENAI"),
    Provider("google", ("gemini",), "GEMINI", "https://generativelanguage.googleapis.com/v1beta/openai/"),
    Provider("meta", ("llama",), "LLAMA", "https://api.llama.com/compat/v1/"),
    Provider("deepseek", ("deepseek",), "DEEPSEEK", "https://api.deepseek.com"),
    Provider("dashscope", ("qwen",), "DASHSCOPE", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
)


def resolve(name: str) -> tuple[Provider, str]:
    """The provider, and its own name for the model. Raises `ValueError` if there is none."""
    named, _, rest = name.partition(":")
    for provider in PROVIDERS:
        if rest and named.lower() == provider.name:
            return provider, rest
    for provider in PROVIDERS:
        if name.lower().startswith(provider.prefixes):
            return provider, name
    raise ValueError(
        f"Cannot tell which provider has the model {name!r}. Write provider:model, with one of "
        f"{', '.join(provider.name for provider in PROVIDERS)}."
    )


def asker(name: str, *, timeout: float) -> Callable[[str], Any]:
    """A function from a prompt to the provider's whole response. It does not retry."""
    provider, model = resolve(name)
    base_url = os.environ.get(f"{provider.variables}_BASE_URL")
    if not (key := os.environ.get(f"{provider.variables}_API_KEY") or (base_url and "none")):
        raise SetupError(f"The model {name!r} needs a key. Set {provider.variables}_API_KEY.")
    create = _endpoint(provider.name == "anthropic", base_url or provider.base_url, key)
    return lambda prompt: create(model=model, messages=[{"role": "user", "content": prompt}], timeout=timeout)


@functools.cache
def _endpoint(is_anthropic: bool, base_url: str | None, key: str) -> Callable[..., Any]:
    try:
        if is_anthropic:
            import anthropic

            messages = anthropic.Anthropic(base_url=base_url, api_key=key, max_retries=0).messages
            return functools.partial(messages.create, max_tokens=_REPLY_TOKENS)
        import openai

        return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0).chat.completions.create
    except ModuleNotFoundError as error:
        raise SetupError(
            f"This model needs the {error.name} package. Run `pip install {error.name}`."
        ) from None
