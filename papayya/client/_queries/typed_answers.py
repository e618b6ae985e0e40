"""Turns what a person types in answer to a question into the data that the question asks for."""

import contextlib
import json
from typing import Any

from papayya._ledger.rows.schema_check import schema_problem

_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def data_from(text: str, schema: dict[str, Any] | None) -> Any:
    """The text itself if the question takes text. Otherwise it is read as yes or no, or else as JSON."""
    if schema is None or schema_problem(text, schema) is None:
        return text
    if (truth := _BOOLEANS.get(text.strip().lower())) is not None and not schema_problem(truth, schema):
        return truth
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text  # The ledger then says why that does not fit.


def choices_of(schema: dict[str, Any] | None) -> list[str]:
    """What to type for each possible answer, if the question has only a few."""
    if schema is not None and schema.get("type") == "boolean":
        return ["Yes", "No"]
    return [each if isinstance(each, str) else json.dumps(each) for each in (schema or {}).get("enum", ())]


def hint_for(schema: dict[str, Any] | None) -> str:
    """What kind of answer the question takes, in a few words."""
    if choices := choices_of(schema):
        return f"one of {', '.join(choices)}"
    if schema is None or schema.get("type") == "string":
        return "text"
    if fields := schema.get("properties"):
        return f"a JSON object with {', '.join(fields)}"
    return {"integer": "a whole number", "number": "a number"}.get(str(schema.get("type")), "JSON")
