"""Identifies values by their content."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable
from typing import Any


def fingerprint(
    tree: Any,
    *,
    ignore: Callable[[str], bool] = lambda text: False,
    by_type: Callable[[dict[str, Any]], bool] = lambda part: False,
) -> str:
    """A digest that equal values share, in any process and wherever their classes are defined.

    Strings that `ignore` picks do not count. Opaque parts that `by_type` picks count only by their type.
    """

    def canonical(tree: Any) -> Any:
        if isinstance(tree, str) and ignore(tree):
            return {"$": "ignored"}
        if isinstance(tree, list):
            return [canonical(part) for part in tree]
        if not isinstance(tree, dict):
            return tree
        if "$" not in tree:
            return {key: canonical(part) for key, part in tree.items()}
        kind, content = tree["$"], canonical(tree["v"])
        if kind in ("set", "frozenset", "dict", "Counter"):
            content = sorted(content, key=digest)
        if kind in ("model", "dataclass", "namedtuple", "enum"):
            kind = re.split("[:.]", tree["c"].partition("[")[0])[-1]
        if "d" in tree and not by_type(tree):
            content = [content, tree["d"]]
        return {"$": kind, "v": content}

    return digest(canonical(tree))


def digest(data: Any) -> str:
    return hashlib.blake2b(json.dumps(data, sort_keys=True).encode(), digest_size=16).hexdigest()


def id_for(*traits: Any) -> str:
    """A UUID that the same traits always give."""
    return str(uuid.UUID(digest(traits), version=4))
