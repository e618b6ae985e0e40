"""Turns texts into vectors, through any OpenAI-style endpoint."""

import array
import base64
import json
import math
import os
import struct
from collections.abc import Sequence
from typing import Annotated, Any

from papayya._redaction import credentials
from papayya._util.options import MustBe, check_value
from papayya._util.threads import io_loop
from papayya.durable._steps import metered_calls
from papayya.errors import ModelBehaviorError, UserError, message_of
from papayya.models import providers
from papayya.models._protocols.fields import field
from papayya.models._provider_names import resolve
from papayya.models._wire.request_cleanup import without_surrogates
from papayya.models._wire.stream_assembly import BrokenReply
from papayya.models.provider_errors import classify_provider_error, status_of

DEFAULT_MODEL = "text-embedding-3-small"
MAX_TEXT_BYTES = 8000
"""No token is shorter than a byte, so this keeps a text within OpenAI's limit of 8,192 tokens."""
BATCH_TEXTS, BATCH_BYTES = 256, 250_000
"""These keep a request within OpenAI's limits of 2,048 inputs and 300,000 tokens."""

Vector = bytes
"""An embedding, packed as little-endian float32."""

_ModelName = Annotated[str, MustBe("the name of an embedding model", pattern=r"\S")]
_Dimensions = Annotated[int, MustBe("a whole number from 1 to 16,000", ge=1, le=16_000)]

_SHORTEST = 100
_SIZES = {"text-embedding-3-small": 1536, "text-embedding-3-large": 3072}
_batch_limits: dict[tuple[str, str], int] = {}
"""The most texts that a request may have, by address and model, as learnt from refusals."""


def floats_of(vector: Vector) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


class Embedder:
    """An embedding model's name and the size of its vectors. Raises `UserError` if either is wrong."""

    def __init__(self, model: str, dimensions: int | None) -> None:
        check_value("model", model, _ModelName, UserError)
        if dimensions is None and model not in _SIZES:
            raise UserError(f"The size of {model}'s vectors is not known. Give it as dimensions=.")
        self.model, self.dimensions = model, _SIZES[model] if dimensions is None else dimensions
        check_value("dimensions", self.dimensions, _Dimensions, UserError)

    async def embed(self, text: str) -> Vector:
        """Embed one text. Inside an item, the call is a step."""
        request = EmbeddingRequest(self, [text])

        async def call() -> dict[str, Any]:
            return {**await request.send(), "vector": request.vectors[0]}

        result = await metered_calls.call_metered("embed", self, [self.dimensions, text], call)
        return bytes(result["vector"])


class EmbeddingRequest:
    """A batch of texts to embed. It is split if the server refuses it, and a retry sends only the rest."""

    def __init__(self, embedder: Embedder, texts: Sequence[str], *, may_skip: bool = False) -> None:
        """With `may_skip`, a text that the server refuses, though it accepts others, gets an empty vector."""
        self._may_skip, self._had_bad_text = may_skip, False
        self._model, self._dimensions = embedder.model, embedder.dimensions
        encoded = (without_surrogates(text).encode() for text in texts)
        self._texts = [data[:MAX_TEXT_BYTES].decode(errors="ignore") for data in encoded]
        self._tokens = self._requests = 0
        self.vectors: list[Vector] = []

    async def send(self) -> dict[str, Any]:
        """Fill `vectors`, and return the usage in the form of a chat completion's."""
        await io_loop().call(self._send(), with_context=True)
        usage = {"prompt_tokens": self._tokens, "completion_tokens": 0, "total_tokens": self._tokens}
        return {"model": self._model, "requests": self._requests, "usage": usage}

    async def _send(self) -> None:
        client = client_for(self._model)
        server = str(client.base_url), self._model
        size = usual = _batch_limits.get(server, BATCH_TEXTS)
        while texts := self._texts[len(self.vectors) :][:size]:
            if (refusal := await self._try_embedding(client, texts)) is None:
                continue
            if len(texts) > 1:
                size = len(texts) // 2
            else:
                await self._shorten_or_skip(client, texts[0], refusal)
                size = usual
        _batch_limits[server] = min(size, usual) if not self._had_bad_text else usual

    async def _shorten_or_skip(self, client: Any, text: str, refusal: Exception) -> None:
        """Embed ever shorter starts of a refused text, since a small model may find it too long."""
        self._had_bad_text = True
        for share in (2, 4, 8, 16):
            start = text[: len(text) // share]
            if len(start) >= _SHORTEST and not await self._try_embedding(client, [start]):
                return
        if not self._may_skip or await self._try_embedding(client, ["A test."]):
            raise refusal
        self.vectors[-1] = b""  # The test text's vector holds the place of the skipped text's.

    async def _try_embedding(self, client: Any, texts: list[str]) -> Exception | None:
        """Embed the texts, or return the error if the server refuses their size or content."""
        try:
            await self._embed(client, texts)
        except Exception as error:
            status = status_of(error)
            is_refusal = status in (400, 413, 422) or (status == 500 and "batch" in message_of(error))
            if not is_refusal or classify_provider_error(error) == "credit":
                raise
            return error
        return None

    async def _embed(self, client: Any, texts: list[str]) -> None:
        import httpx2

        body: dict[str, Any] = {"model": self._model, "input": texts}
        if _SIZES.get(self._model, self._dimensions) != self._dimensions:
            body["dimensions"] = self._dimensions
        # Servers disagree on `encoding_format`, which the SDK's own method always sends.
        response = await client.post("/embeddings", body=body, cast_to=httpx2.Response)
        try:
            reply = json.loads(response.content)
            rows = sorted(reply["data"], key=lambda row: row.get("index") or 0)
            vectors = [_read(row["embedding"]) for row in rows]
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error):
            shown = response.text[:200]
            raise BrokenReply(f"the reply holds no embeddings, so check the base URL: {shown!r}") from None
        if len(vectors) != len(texts):
            raise BrokenReply(f"it gave {len(vectors)} embeddings for {len(texts)} texts")
        for numbers in vectors:
            if len(numbers) != self._dimensions:
                raise UserError(
                    f"{self._model} gives vectors of {len(numbers)} numbers, not {self._dimensions}. "
                    "Correct dimensions=."
                )
            if not math.isfinite(sum(numbers)):
                raise ModelBehaviorError(f"{self._model} gave a vector that holds NaN or infinity.")
        reported = field(reply, "usage", "prompt_tokens") or field(reply, "usage", "total_tokens")
        self._tokens += reported if type(reported) is int else math.ceil(sum(map(len, texts)) / 4)
        self._requests += 1
        self.vectors += [struct.pack(f"<{len(numbers)}f", *numbers) for numbers in vectors]


def _read(given: Any) -> Sequence[float]:
    """An embedding's numbers, from base64 or from a list. One too large for float32 becomes infinity."""
    return floats_of(base64.b64decode(given)) if isinstance(given, str) else array.array("f", given)


def client_for(model: str) -> Any:
    """The OpenAI client for embeddings, from the environment. Raises `UserError` if there is no key."""
    (own_url, own_key), (url, key) = map(providers.read_endpoint, ("PAPAYYA_EMBEDDINGS", "OPENAI"))
    if not (own_key or key or own_url):
        raise UserError(
            f"The embedding model {model!r} needs a key. Set OPENAI_API_KEY, or for another server "
            "PAPAYYA_EMBEDDINGS_BASE_URL."
        )
    credentials.hide(own_key, key, lasting=True)
    address = url or resolve("gpt")[0].base_url
    if own_url.rstrip("/") not in ("", address.rstrip("/")):  # It is never sent what is meant for OpenAI.
        return providers.client_for(os.getpid(), "other", own_url, own_key or "none")
    return providers.client_for(os.getpid(), "openai", address, own_key or key or "none")
