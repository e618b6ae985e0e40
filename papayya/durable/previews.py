"""Views of encoded values: plain JSON, fingerprints, snapshots, and short redacted previews."""

import datetime as dt
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from papayya import policy
from papayya.durable import values
from papayya.errors import EncodingError
from papayya.policy import REDACTED, Side

SNAPSHOT_BYTES = 64 * 1024
PREVIEW_CHARACTERS = 800
WITHHELD = "(not captured)"

_SECRET_NAME = re.compile(
    r"(api[_-]?key|secret([_-]?(access[_-]?)?key)?|passw(or)?d|authorization|credentials?|cookie"
    r"|private[_-]?key|(^|[_-]|access|auth|refresh)token)$",
    re.I,
)
_SECRET_TEXT = re.compile(r"\bsk-[\w-]{16,}|(?<=Bearer )[\w.~+/=-]{12,}|(?<=:)[^\s/@:]+(?=@[\w.\[-]+[:/])")


def plain(tree: Any) -> Any:
    """An encoded value as ordinary JSON data, for people and other languages."""
    if isinstance(tree, list):
        return [plain(part) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: plain(part) for key, part in tree.items()}
    kind, content = tree["$"], tree["v"]
    if kind in ("dict", "OrderedDict", "Counter"):
        pairs = ((plain(key), plain(part)) for key, part in content)
        return {key if isinstance(key, str) else json.dumps(key): part for key, part in pairs}
    if kind == "str":
        return values.decode(tree)
    if kind == "timedelta":
        return dt.timedelta(*content).total_seconds()
    return f"<{content}>" if kind == "opaque" else plain(content)


def fingerprint(tree: Any, ignore: Callable[[str], bool] = lambda text: False) -> str:
    """A digest that equal values share, in any process and wherever their classes are defined."""
    return digest(_canonical(tree, ignore))


def digest(data: Any) -> str:
    return hashlib.blake2b(json.dumps(data, sort_keys=True).encode(), digest_size=16).hexdigest()


def id_for(*traits: Any) -> str:
    """A UUID that the same traits always give."""
    return str(uuid.UUID(digest(traits), version=4))


def _canonical(tree: Any, ignore: Callable[[str], bool]) -> Any:
    if isinstance(tree, str) and ignore(tree):
        return {"$": "ignored"}
    if isinstance(tree, list):
        return [_canonical(part, ignore) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: _canonical(part, ignore) for key, part in tree.items()}
    kind, content = tree["$"], _canonical(tree["v"], ignore)
    if kind in ("set", "frozenset", "dict", "Counter"):
        content = sorted(content, key=digest)
    if kind in ("model", "dataclass", "namedtuple", "enum"):
        kind = re.split("[:.]", tree["c"].partition("[")[0])[-1]
    return {"$": kind, "v": content}


def snapshot(value: Any) -> Any:
    """A copy of the value to store beside a step: shortened past 64 KiB, `None` if it cannot be encoded."""
    try:
        tree = values.encode(value)
    except EncodingError:
        return None
    text = json.dumps(tree, ensure_ascii=False)
    if (size := len(text.encode())) > SNAPSHOT_BYTES:
        return {"__truncated__": True, "bytes": size, "preview": text[:256]}
    return values.decode(tree)


def preview(tree: Any, side: Side) -> Any:
    """An encoded value under the `observe` policy, cut down to about 800 characters, credentials hidden."""
    rules, room = policy.current(), PREVIEW_CHARACTERS

    def cut(part: Any, depth: int) -> Any:
        nonlocal room
        if isinstance(part, str):
            text = shorten(part, max(min(room, PREVIEW_CHARACTERS // 2), 20))
            room -= len(text) + 3
            return text
        if not isinstance(part, dict | list):
            room -= len(str(part)) + 1
            return part
        room -= 3
        if depth > 8:
            return "…"
        kept: dict[Any, Any] = {}
        for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
            if room <= 0:
                kept["…"] = f"… {len(part) - len(kept)} more"
                break
            if isinstance(key, str):
                inner = REDACTED if inner and _SECRET_NAME.search(key[-40:]) else inner
                key = shorten(key, 80)
                room -= len(key) + 3
            kept[key] = cut(inner, depth + 1)
        return kept if isinstance(part, dict) else list(kept.values())

    return cut(rules.clean(plain(tree)), 0) if rules.captures(side) else WITHHELD


def shorten(text: str, limit: int = 300) -> str:
    """Text that is safe to hand to Temporal or a log: bounded, valid UTF-8, credentials hidden."""
    # Redact a little past the cut, so that no credential is cut in two and half shown.
    shown = _SECRET_TEXT.sub(REDACTED, without_secrets(text[: limit + 200]))
    if len(text) > limit:
        shown = f"{shown[:limit]}… ({len(text):,} characters)"
    return values.SURROGATE.sub("\ufffd", shown).replace("\0", "\ufffd")


_known_secrets: set[str] = set()


def hide(*secrets: str | None) -> None:
    """Keep these credentials, and those in the environment, out of every preview from now on."""
    from_environment = (os.environ[name] for name in os.environ if _SECRET_NAME.search(name))
    found = {secret for secret in (*secrets, *from_environment) if secret and len(secret) >= 8}
    global _known_secrets
    _known_secrets = _known_secrets | found


def hide_named(settings: Mapping[str, str]) -> None:
    """The same, for those of some headers or variables whose names say that they are credentials."""
    hide(*(value.rpartition(" ")[2] for name, value in settings.items() if _SECRET_NAME.search(name)))


def without_secrets(text: str) -> str:
    """Less the credentials that papayya knows."""
    for secret in _known_secrets:
        text = text.replace(secret, REDACTED)
    return text
