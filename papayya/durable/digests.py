"""Identifies values by their content."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable
from typing import Any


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
