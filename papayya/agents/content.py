"""Builds the parts of a message that holds images as well as text."""

import base64
import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

__all__ = ["MessageContent", "image", "parts", "text"]

MessageContent = str | Sequence[str | Path | dict[str, Any]]
"""A message for an agent: text, or a list of parts. `parts` says how each part is read."""

_IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".bmp": "image/bmp",
}
_WEB = ("http://", "https://")


def text(value: str) -> dict[str, Any]:
    """Make a part that is sent as text, even if it looks like an image's name or address."""
    if not isinstance(value, str):
        raise TypeError(f"content.text takes a string, not a {type(value).__name__}.")
    return {"type": "text", "text": value}


def image(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Make an image part from a web address, a data URI, or the path of a file, which is read now.

    Raises:
        ValueError: The file's name does not end like an image's.
        OSError: The file cannot be read.
    """
    if not (isinstance(source, str) and source[:8].lower().startswith((*_WEB, "data:"))):
        path = Path(source)
        kind = _IMAGE_TYPES.get(path.suffix.lower()) or mimetypes.guess_type(path)[0] or ""
        if not kind.startswith("image/"):
            raise ValueError(f"{path} is not named like an image. Use one of {', '.join(_IMAGE_TYPES)}.")
        source = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


def parts(message: MessageContent) -> list[dict[str, Any]]:
    """Return a message as a list of parts, in the Chat Completions format.

    In a list, a `Path` is an image file, and a dict with a `type` is already a part. A string is an image if
    it is an image's web address or data URI, and is otherwise text. A string is never read as a file.

    Raises:
        TypeError: The message, or one of its parts, has another type.
        ValueError: The list is empty, or one of its strings looks like the name of an image file.
    """
    if isinstance(message, str):
        return [text(message)]
    if not isinstance(message, list | tuple):
        raise TypeError(f"A message is a string or a list of parts, not a {type(message).__name__}.")
    if not message:
        raise ValueError("The message is an empty list. Give it some text or an image.")
    return [_part(item) for item in message]


def _part(item: object) -> dict[str, Any]:
    if isinstance(item, os.PathLike):
        return image(item)
    if isinstance(item, dict) and "type" in item:
        return item
    if not isinstance(item, str):
        given = "dict without one" if isinstance(item, dict) else type(item).__name__
        raise TypeError(f'A part of a message is a string, a Path or a dict with a "type", not a {given}.')
    start, endings = item[:11].lower(), tuple(_IMAGE_TYPES)
    if start.startswith(_WEB):
        return image(item) if _path_of(item).lower().endswith(endings) else text(item)
    if start == "data:image/":
        return image(item)
    if item[-5:].lower().endswith(endings):
        raise ValueError(
            f"{item[-100:]!r} looks like the name of an image, and a string is never read as a file. "
            "Use Path(...) to send the image, or content.text(...) to send the words."
        )
    return text(item)


def _path_of(address: str) -> str:
    try:
        return "" if len(address.split()) > 1 else urlsplit(address).path
    except ValueError:
        return ""
