"""Keeps the names that Temporal stores within the 255 bytes that its SQL databases have for each."""

import hashlib

MAX_NAME_BYTES = 255


def size_of(name: str) -> int:
    """A name's length in bytes of UTF-8."""
    return len(name.encode(errors="surrogatepass"))


def fitted(name: str) -> str:
    """The name itself if it fits. Otherwise its start, and a digest that keeps it distinct.

    Workflows and task queues are found by the result, so it must never change for a given name.
    """
    encoded = name.encode(errors="surrogatepass")
    if len(encoded) <= MAX_NAME_BYTES:
        return name
    digest = hashlib.blake2b(encoded, digest_size=16).hexdigest()
    return f"{encoded[: MAX_NAME_BYTES - len(digest) - 1].decode(errors='ignore')}~{digest}"
