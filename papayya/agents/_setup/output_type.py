"""Turns an agent's `output_type` into a JSON schema, and parses the final answer into that type."""

import contextlib
import functools
import json
import re
from typing import Any

import pydantic

from papayya.agents.tools.parameters import portable, problems_of, untitled
from papayya.errors import ModelBehaviorError, UserError
from papayya.models._wire.request_cleanup import WRAPPER_KEY, top_of

_FENCED = re.compile(r"```(?:json)?(.*)```", re.S | re.I)


class OutputType:
    def __init__(self, declared: Any) -> None:
        self._name = getattr(declared, "__name__", str(declared))
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(portable(declared))
            self.schema = untitled(self._adapter.json_schema())
        except Exception as error:  # It may be any object at all.
            raise UserError(
                f"output_type {declared!r} has no JSON schema ({str(error).splitlines()[0][:200]}). "
                "Use a dataclass, a Pydantic model, a TypedDict or a built-in type."
            ) from None

    def parse(self, text: str) -> Any:
        """Parse an answer, or raise `ModelBehaviorError`. A code fence or a `<think>` block is ignored."""
        bare = text.rpartition("</think>")[2]
        fenced = _FENCED.search(bare)
        problems = []
        for candidate in dict.fromkeys([text, bare, fenced[1] if fenced else bare]):
            try:
                return self._adapter.validate_json(self._unwrapped(candidate))
            except pydantic.ValidationError as error:
                problems.append(problems_of(error))
        raise ModelBehaviorError(f"The model's answer does not fit output_type {self._name}: {problems[-1]}")

    def _unwrapped(self, text: str) -> str:
        """Remove the object that the request wraps around a schema which is not itself an object."""
        if top_of(self.schema).get("type") != "object":
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(data := json.loads(text), dict) and list(data) == [WRAPPER_KEY]:
                    return json.dumps(data[WRAPPER_KEY])
        return text


def output_type_of(declared: Any) -> OutputType | None:
    """Return the parser for a declared `output_type`, or `None` for plain text. Raises `UserError`."""
    if declared is None or declared is str:
        return None
    if isinstance(declared, str | dict):
        raise UserError(
            "output_type takes a type, such as a dataclass or a Pydantic model, not its schema or name."
        )
    return _cached(declared) if isinstance(declared, type) else OutputType(declared)


_cached = functools.lru_cache(256)(OutputType)
