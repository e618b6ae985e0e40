"""Normalises the reasons of items that did not work, so that reasons with one cause are equal."""

import hashlib
import re

_CHARACTERS = 300
_FOLDS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\s+", " "),
        (r"\bhttps?://[^\s'\"]+", "<url>"),
        (r"(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]+", "<email>"),
        (r"input_value=.*?(?=, input_type=|$)", "input_value=<value>"),
        (r"\b[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b", "<id>"),
        (r"\b(req|chatcmpl|msg|call|resp|toolu)[_-][A-Za-z0-9]{8,}", "<id>"),
        # A word with a digit in it, unless it is the exception's own name.
        (r"(?<=[^\w-])(?=[A-Za-z])[\w-]*\d[\w-]*", "<id>"),
        # A number, unless it is an HTTP status.
        (r"(?<!\w)(?!(?<=code: )[45]\d\d\b)\d([\w.,:-]*\w)?", "<n>"),
        # The offending value, which ends many messages. A KeyError's is the cause itself.
        (r"(?<!^KeyError: )(?<= )('[^']*'|\"[^\"]*\")$", "<value>"),
    )
]


def fold(reason: str, item_id: str | None) -> str:
    """Replace the parts of a reason that differ from item to item, such as ids, with placeholders."""
    text = reason[: 2 * _CHARACTERS]
    if item_id and len(item_id) > 2:
        text = re.sub(rf"(?<!\w){re.escape(item_id)}(?!\w)", "<id>", text)
    for pattern, replacement in _FOLDS:
        text = pattern.sub(replacement, text)
    return text.strip()[:_CHARACTERS]


def unnumbered(label: str) -> str:
    """Remove the numbers of repeated calls from a step's label: `fetch#2` becomes `fetch`."""
    return re.sub(r"#\d+(?=/|$)", "", label)


def cluster_id(*traits: str | None) -> str:
    """Hash the traits. The id starts with `p`, so it is never taken for the start of a UUID."""
    return "p" + hashlib.blake2b(ascii(traits).encode(), digest_size=4).hexdigest()
