"""JSON as the stores keep it."""

import json
from typing import Any


def dumps(value: Any, what: str) -> str:
    """For an `AnyText` column. Escapes would turn two lone surrogates into one character."""
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} may hold only JSON data: {error}") from None
