"""One way to ask each protocol through its real SDK, sync or async, streamed or not."""

import asyncio

import anthropic
import openai

PROTOCOLS = ("chat", "responses", "messages")
WAYS = [(protocol, way) for protocol in PROTOCOLS for way in ("sync", "async", "stream", "async stream")]


def user(text):
    return [{"role": "user", "content": text}]


def _create(protocol, prompt, is_async, options):
    if protocol == "messages":
        client = anthropic.AsyncAnthropic() if is_async else anthropic.Anthropic()
        options = {"model": "claude-haiku-4-5", "max_tokens": 1000, **options}
        return client, lambda: client.messages.create(messages=user(prompt), **options)
    client, options = openai.AsyncOpenAI() if is_async else openai.OpenAI(), {"model": "gpt-5.5", **options}
    if protocol == "responses":
        return client, lambda: client.responses.create(input=prompt, **options)
    return client, lambda: client.chat.completions.create(messages=user(prompt), **options)


def text_of(piece):
    """The text in a response, or in one event of a stream."""
    if hasattr(piece, "choices"):
        [choice] = piece.choices  # A chunk of usage, which has none, must not get here unasked.
        return (choice.delta if hasattr(choice, "delta") else choice.message).content or ""
    if hasattr(piece, "output_text"):
        return piece.output_text
    if piece.type == "message":
        return "".join(getattr(block, "text", "") for block in piece.content)
    delta = getattr(piece, "delta", "")
    return delta if piece.type == "response.output_text.delta" else getattr(delta, "text", "")


def ask(prompt="Hi", protocol="chat", way="sync", **options):
    """The reply's text. The SDK has its default retries."""
    if "async" in way:
        return asyncio.run(ask_async(prompt, protocol, stream="stream" in way, **options))
    client, create = _create(protocol, prompt, False, {"stream": way == "stream", **options})
    with client:
        return "".join(map(text_of, create() if way == "stream" else [create()]))


async def ask_async(prompt="Hi", protocol="chat", **options):
    client, create = _create(protocol, prompt, True, options)
    async with client:
        if options.get("stream"):
            return "".join([text_of(piece) async for piece in await create()])
        return text_of(await create())
