"""The providers that papayya knows, and which of them a model's name means."""

from dataclasses import dataclass
from typing import Literal

APIS: dict[str, Literal["chat", "responses"]] = {"openai-chat": "chat", "openai-responses": "responses"}
"""The prefixes that name one of OpenAI's protocols as well as the provider."""


@dataclass(frozen=True)
class Provider:
    """A company that serves models. A model whose name starts with one of `prefixes` is taken to be its."""

    name: str
    prefixes: tuple[str, ...]
    variables: str
    """The prefix of its `_API_KEY` and `_BASE_URL` environment variables."""
    base_url: str


PROVIDERS = (
    Provider("anthropic", ("claude",), "ANTHROPIC", "https://api.anthropic.com"),
    Provider("openai", ("gpt", "o1", "o3", "o4", "chatgpt", "codex"), "OPENAI", "https://api.openai.com/v1"),
    Provider("google", ("gemini",), "GEMINI", "https://generativelanguage.googleapis.com/v1beta/openai/"),
    Provider("meta", ("llama",), "LLAMA", "https://api.llama.com/compat/v1/"),
    Provider("deepseek", ("deepseek",), "DEEPSEEK", "https://api.deepseek.com"),
    Provider("dashscope", ("qwen",), "DASHSCOPE", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
)


def resolve(name: str) -> tuple[Provider, str]:
    """The model's provider, and that provider's name for it. Raises `ValueError` if there is none."""
    named, _, rest = name.partition(":")
    for provider in PROVIDERS:
        if rest and ("openai" if named.lower() in APIS else named.lower()) == provider.name:
            return provider, rest
    for provider in PROVIDERS:
        if name.lower().startswith(provider.prefixes):
            return provider, name
    raise ValueError(
        f"Cannot tell which provider has the model {name!r}. Write provider:model, with one of "
        f"{', '.join(provider.name for provider in PROVIDERS)}."
    )
