"""Hashes encoded values, so that equal values can be recognised in another process."""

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
    """A digest of an encoded value. Equal values share it, whatever modules their classes are in.

    Stored keys are made from it, so its result for a given tree must never change.

    Args:
        tree: The value, as `values.encode` or `identities.describe` returned it.
        ignore: Picks the strings whose content does not count.
        by_type: Picks the opaque parts that count only by their type.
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
    """A 128-bit hash of JSON data, in hexadecimal."""
    return hashlib.blake2b(json.dumps(data, sort_keys=True).encode(), digest_size=16).hexdigest()


def id_for(*traits: Any) -> str:
    """A UUID that is always the same for the same JSON values."""
    return str(uuid.UUID(digest(traits), version=4))
