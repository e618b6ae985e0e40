"""Keeps credentials out of the text that papayya shows or stores about an item."""

import os
import re
import threading
from collections.abc import Mapping

from papayya._redaction.policy import REDACTED
from papayya._util.display_text import SURROGATE
from papayya._util.recent import Recent

SECRET_NAME = re.compile(
    r"(api[_-]?key|secret([_-]?(access[_-]?)?key)?|passw(or)?d|authorization|credentials?|cookie"
    r"|private[_-]?key|(^|[_-]|access|auth|refresh)token)$",
    re.I,
)
"""Headers with these names are left out of a request's identity. Stored keys depend on this pattern."""
HIDDEN_NAME = re.compile(
    rf"{SECRET_NAME.pattern}|(session|api|id)token$|(subscription|openai)[_-]?key$", re.I
)
"""The names whose values are never shown."""
_SECRET_TEXT = re.compile(r"\bsk-[\w-]{16,}|(?<=Bearer )[\w.~+/=-]{12,}|(?<=:)[^\s/@:]+(?=@[\w.\[-]+[:/])")
_URL_PASSWORD = re.compile(r"(://[^\s/@:]*:)[^\s/@]+(?=@)")
_MAX_RECENT_SECRETS = 1000

_lock = threading.Lock()
_lasting_secrets: set[str] = set()
"""Those that are given once, such as the database's password. They are never forgotten."""
_recent_secrets = Recent[str, bool](_MAX_RECENT_SECRETS)
_known_secrets: tuple[str, ...] = ()
"""Longest first, because one may be the start of another."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def shorten(text: str, limit: int = 300) -> str:
    """Make text safe for Temporal or a log: cut at `limit` characters, valid UTF-8, and no credentials."""
    # Redact a little past the cut, so that no credential is cut in two and half shown.
    margin = max(200, len(_known_secrets[0]) if _known_secrets else 0)
    shown = _SECRET_TEXT.sub(REDACTED, without_secrets(text[: limit + margin])[: limit + 200])
    shown = _URL_PASSWORD.sub(rf"\1{REDACTED}", shown) if "@" in shown else shown
    if len(text) > limit:
        shown = f"{shown[:limit]}… ({len(text):,} characters)"
    return SURROGATE.sub("\ufffd", shown).replace("\0", "\ufffd")


def hide(*secrets: str | None, lasting: bool = False) -> None:
    """From now on, redact these credentials, and those in the environment. Very short values are ignored.

    Tokens are renewed, so only the last thousand are kept. Pass `lasting` for one that is given only once.
    """
    global _known_secrets
    from_environment = [os.environ[name] for name in os.environ if HIDDEN_NAME.search(name)]
    found = [secret for secret in (*secrets, *from_environment) if secret and len(secret) >= 8]
    with _lock:
        is_new = not all(map(_recent_secrets.get, found))
        _lasting_secrets.update(found if lasting else ())
        for secret in found:
            _recent_secrets.put(secret, True)
        if is_new:
            _known_secrets = tuple(sorted({*_lasting_secrets, *_recent_secrets}, key=len, reverse=True))


def hide_named(settings: Mapping[str, str], *, lasting: bool = False) -> None:
    """Like `hide`, for the headers or environment variables whose names suggest a credential."""
    found = (value.strip().rpartition(" ")[2] for name, value in settings.items() if HIDDEN_NAME.search(name))
    hide(*found, lasting=lasting)


def without_secrets(text: str) -> str:
    """The text with every credential that was given to `hide` redacted."""
    for secret in _known_secrets:
        text = text.replace(secret, REDACTED)
    return text
