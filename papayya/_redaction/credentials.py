"""Keeps credentials out of the text that papayya shows or stores about an item."""

import os
import re
from collections.abc import Mapping

from papayya._redaction.policy import REDACTED
from papayya._util.display_text import SURROGATE

SECRET_NAME = re.compile(
    r"(api[_-]?key|secret([_-]?(access[_-]?)?key)?|passw(or)?d|authorization|credentials?|cookie"
    r"|private[_-]?key|(^|[_-]|access|auth|refresh)token)$",
    re.I,
)
_SECRET_TEXT = re.compile(r"\bsk-[\w-]{16,}|(?<=Bearer )[\w.~+/=-]{12,}|(?<=:)[^\s/@:]+(?=@[\w.\[-]+[:/])")
_known_secrets: set[str] = set()


def shorten(text: str, limit: int = 300) -> str:
    """Make text safe for Temporal or a log: cut at `limit` characters, valid UTF-8, and no credentials."""
    # Redact a little past the cut, so that no credential is cut in two and half shown.
    shown = _SECRET_TEXT.sub(REDACTED, without_secrets(text[: limit + 200]))
    if len(text) > limit:
        shown = f"{shown[:limit]}… ({len(text):,} characters)"
    return SURROGATE.sub("\ufffd", shown).replace("\0", "\ufffd")


def hide(*secrets: str | None) -> None:
    """From now on, redact these credentials, and those in the environment. Very short values are ignored."""
    from_environment = (os.environ[name] for name in os.environ if SECRET_NAME.search(name))
    found = {secret for secret in (*secrets, *from_environment) if secret and len(secret) >= 8}
    global _known_secrets
    _known_secrets = _known_secrets | found


def hide_named(settings: Mapping[str, str]) -> None:
    """Like `hide`, for the headers or environment variables whose names suggest a credential."""
    hide(*(value.strip().rpartition(" ")[2] for name, value in settings.items() if SECRET_NAME.search(name)))


def without_secrets(text: str) -> str:
    """The text with every credential that was given to `hide` redacted."""
    for secret in _known_secrets:
        text = text.replace(secret, REDACTED)
    return text
