"""Hashes encoded values, so that equal values can be recognised in another process."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable
from typing import Any

_to_json = json.JSONEncoder(sort_keys=True).encode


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
    return digest(_canonical(tree, ignore, by_type))


def _canonical(tree: Any, ignore: Callable[[str], bool], by_type: Callable[[dict[str, Any]], bool]) -> Any:
    if isinstance(tree, str) and ignore(tree):
        return {"$": "ignored"}
    if isinstance(tree, list):
        return [_canonical(part, ignore, by_type) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: _canonical(part, ignore, by_type) for key, part in tree.items()}
    kind, content = tree["$"], _canonical(tree["v"], ignore, by_type)
    if kind in ("set", "frozenset", "dict", "Counter"):
        content = sorted(content, key=digest)
    if kind in ("model", "dataclass", "namedtuple", "enum"):
        kind = re.split("[:.]", tree["c"].partition("[")[0])[-1]
    if "d" in tree and not by_type(tree):
        content = [content, tree["d"]]
    return {"$": kind, "v": content}


def digest(data: Any) -> str:
    """A 128-bit hash of JSON data, in hexadecimal."""
    return hashlib.blake2b(_to_json(data).encode(), digest_size=16).hexdigest()


def id_for(*traits: Any) -> str:
    """A UUID that is always the same for the same JSON values."""
    return str(uuid.UUID(digest(traits), version=4))
