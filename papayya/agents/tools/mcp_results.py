"""Turns an MCP server's result into what the model reads. Every part is shown, or has a marker."""

import base64
import email.message
import json
import re
from collections.abc import Sequence
from typing import Any, Self

from papayya._redaction import credentials
from papayya.models._wire.attachments import Attachment, Attachments

_TEXT_TYPE = re.compile(r"^text/|[/+-](json|ndjson|jsonl|xml|yaml|toml|javascript|sql|csv|sh)$|octet-stream")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_WRAPPERS = (["result"], ["content"])
"""The one key under which servers' SDKs repeat a result as structured content."""
_MIN_REPEATED_CHARACTERS = 32
"""Shorter base64 could be part of an ordinary word, so it is not looked for inside text."""


class RemoteError(Exception):
    """An MCP server reported that a call failed."""


class TextWithAttachments(str):
    """A result's text, which has a marker for each of its attachments."""

    attachments: list[Attachment]

    def __new__(cls, text: str, attachments: Sequence[Attachment] = ()) -> Self:
        self = super().__new__(cls, text)
        self.attachments = list(attachments)
        return self


def read_result(result: Any) -> Any:
    """Return the text of a `CallToolResult`, or its structured content if that is all that it has.

    Raises `RemoteError`, with the same text, if the result is an error.
    """
    reader = _Reader()
    shown = [text for block in result.content if (text := reader.block(block))]
    structured = reader.data(result.structured_content)
    if not (shown or result.is_error or reader.found.sendable):
        return structured
    if structured is not None and not _repeats(result.structured_content, result.content):
        shown.append(json.dumps(structured, ensure_ascii=False))
    text = reader.without_base64("\n".join(shown))
    if result.is_error:
        raise RemoteError(Attachments().without_data_uris(text) or "the server gave no reason")
    return TextWithAttachments(text, reader.found.sendable) if reader.found.sendable else text


def without_secrets(result: Any) -> Any:
    """Return what `read_result` gave, with every known credential redacted."""
    if isinstance(result, TextWithAttachments):
        marked = [{**each, "marker": without_secrets(each["marker"])} for each in result.attachments]
        return TextWithAttachments(credentials.without_secrets(str(result)), marked)
    if isinstance(result, dict):
        return {without_secrets(key): without_secrets(part) for key, part in result.items()}
    if isinstance(result, list):
        return [without_secrets(part) for part in result]
    return credentials.without_secrets(result) if isinstance(result, str) else result


class _Reader:
    """Reads the parts of one result as text, and collects its images and files."""

    def __init__(self) -> None:
        self.found = Attachments()
        self._markers: dict[str, str] = {}
        """The marker for each piece of base64."""

    def block(self, block: Any) -> str:
        if block.type == "text":
            return str(block.text)
        if block.type in ("image", "audio"):
            return self._mark(block.mime_type, block.data)
        if block.type == "resource":
            return self._resource(block.resource)
        about = block.model_dump(by_alias=True, exclude_none=True, exclude={"type", "icons", "meta"})
        return f"[{block.type} {json.dumps(about, ensure_ascii=False)}]"

    def data(self, value: Any) -> Any:
        """Return structured content, with markers for the base64 of any content blocks that it holds."""
        if isinstance(value, list):
            return [self.data(part) for part in value]
        if not isinstance(value, dict):
            return self._markers.get(value, value) if isinstance(value, str) else value
        is_media = value.get("type") in ("image", "audio", "blob") and "mimeType" in value
        key = "data" if is_media else "blob" if "uri" in value else None
        if isinstance(data := value.get(key), str) and data not in self._markers:
            value = {**value, key: self._mark(str(value.get("mimeType") or ""), data)}
        return {name: self.data(part) for name, part in value.items()}

    def without_base64(self, text: str) -> str:
        """Replace the base64 seen so far with markers, as servers often repeat structured content as text."""
        for data, marker in self._markers.items():
            if len(data) >= _MIN_REPEATED_CHARACTERS:
                text = text.replace(data, marker)
        return text

    def _resource(self, resource: Any) -> str:
        text = getattr(resource, "text", None)
        if text is None and (text := _decoded(resource.blob, resource.mime_type)) is None:
            return self._mark(resource.mime_type, resource.blob, resource.uri)
        media_type = f" ({resource.mime_type})" if resource.mime_type else ""
        return f"[resource {resource.uri}{media_type}]\n{text}\n[end of resource]"

    def _mark(self, media_type: str | None, data: str, name: str | None = None) -> str:
        marker = self.found.mark(media_type, data, name)
        if data:
            self._markers[data] = marker
        return marker


def _decoded(blob: str, media_type: str | None) -> str | None:
    """Return the text of a file that was sent as base64, or `None` if the file is not text."""
    header = email.message.Message()
    header["Content-Type"] = media_type or "text/plain"
    if not _TEXT_TYPE.search(header.get_content_type()):
        return None
    try:
        text = base64.b64decode(blob).decode(header.get_content_charset("utf-8-sig"))
    except (ValueError, LookupError):
        return None
    return None if _CONTROL.search(text) else text


def _repeats(structured: Any, blocks: list[Any]) -> bool:
    """Return whether the text blocks already hold the structured content, as the protocol recommends."""
    texts = [block.text for block in blocks if block.type == "text"]
    if any(_says(text, structured) for text in texts):
        return True
    if isinstance(structured, dict) and list(structured) in _WRAPPERS:
        [wrapped] = structured.values()
        return _repeats(wrapped, blocks)
    is_one_for_each = isinstance(structured, list) and len(structured) == len(texts)
    return is_one_for_each and all(map(_says, texts, structured))


def _says(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
