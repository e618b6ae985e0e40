"""Makes views of values for people: plain JSON, snapshots, and short redacted previews."""

import datetime as dt
import json
from typing import Any

from papayya._redaction.active_policy import current_policy
from papayya._redaction.credentials import HIDDEN_NAME, shorten
from papayya._redaction.policy import REDACTED, Side
from papayya._serialization import arrays, values
from papayya.errors import EncodingError

SNAPSHOT_BYTES = 64 * 1024
PREVIEW_CHARACTERS = 800
_PREVIEW_ARRAY_SIZE = 1000
WITHHELD = "(not captured)"


def plain(tree: Any, *, brief: bool = False) -> Any:
    """An encoded value as ordinary JSON data, for people and other languages.

    With `brief`, a large array or table is shown only by its shape.
    """
    if isinstance(tree, list):
        return [plain(part, brief=brief) for part in tree]
    if not isinstance(tree, dict):
        return tree
    if "$" not in tree:
        return {key: plain(part, brief=brief) for key, part in tree.items()}
    kind, content = tree["$"], tree["v"]
    if kind in ("dict", "OrderedDict", "Counter"):
        pairs = [[plain(key), plain(part, brief=brief)] for key, part in content]
        by_text = {key if isinstance(key, str) else json.dumps(key): part for key, part in pairs}
        return by_text if len(by_text) == len(pairs) else pairs  # Keys such as 1 and "1" would collide.
    if kind in ("str", "opaque"):
        return values.decode(tree)
    if kind == "timedelta":
        return dt.timedelta(*content).total_seconds()
    if kind in arrays.KINDS:
        return _plain_array(values.decode(tree), brief=brief)
    return plain(content, brief=brief)


def _plain_array(array: Any, *, brief: bool) -> Any:
    if brief and arrays.size_of(array) > _PREVIEW_ARRAY_SIZE:
        return f"<{type(array).__name__} of shape {array.shape}>"
    return plain(values.encode_lossy(arrays.to_builtin(array)))


def outline(value: Any) -> Any:
    """Encode a value cheaply, for a preview. Objects are not read, and large arrays show only their shape."""

    def substitute(part: Any) -> dict[str, Any]:
        shown = array_preview(part)
        return values.opaque(part) if shown is None else {**values.opaque(part), "s": shown}

    return values.encode_lossy(value, substitute)


def array_preview(value: Any) -> Any:
    """A NumPy or pandas value as brief JSON data, or `None` for any other value."""
    return _plain_array(value, brief=True) if arrays.is_array_value(value) else None


def snapshot(value: Any) -> Any:
    """A copy of the value to store beside a step: shortened past 64 KiB, `None` if it cannot be encoded."""
    try:
        tree = values.encode(value, max_array_size=values.SMALL_ARRAY_SIZE)
    except EncodingError:
        return None
    text = json.dumps(tree, ensure_ascii=False)
    if (size := len(text.encode())) > SNAPSHOT_BYTES:
        return {"__truncated__": True, "bytes": size, "preview": text[:256]}
    return values.decode(tree)


def preview(tree: Any, side: Side) -> Any:
    """An encoded value cut to about 800 characters, redacted by the `observe` policy, credentials hidden."""
    rules = current_policy()
    return _Cutter().cut(rules.clean(plain(tree, brief=True)), 0) if rules.captures(side) else WITHHELD


class _Cutter:
    characters_left = PREVIEW_CHARACTERS

    def cut(self, part: Any, depth: int) -> Any:
        if isinstance(part, str):
            text = shorten(part, max(min(self.characters_left, PREVIEW_CHARACTERS // 2), 20))
            self.characters_left -= len(text) + 3
            return text
        if not isinstance(part, dict | list):
            self.characters_left -= len(str(part)) + 1
            return part
        self.characters_left -= 3
        if depth > 8:
            return "…"
        kept: dict[Any, Any] = {}
        for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
            if self.characters_left <= 0:
                kept["…"] = f"… {len(part) - len(kept)} more"
                break
            if isinstance(key, str):
                inner = REDACTED if inner and HIDDEN_NAME.search(key[-40:]) else inner
                key = shorten(key, 80)
                self.characters_left -= len(key) + 3
            kept[key] = self.cut(inner, depth + 1)
        return kept if isinstance(part, dict) else list(kept.values())
