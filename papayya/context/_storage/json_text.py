"""Writes the JSON that sessions, memories and caches store."""

import json
from typing import Any


def dumps(value: Any, what: str) -> str:
    """Compact JSON for an `AnyText` column. Raises a `TypeError` that names `what` if the value is not JSON.

    Non-ASCII text is not escaped, because two escaped lone surrogates would be read back as one character.
    """
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} may hold only JSON data: {error}") from None
