"""Keeps the fields that papayya's own classes have gained from changing the keys of recorded calls.

A step that is given one of our objects finds its record by that object's fields. So a field that was added
after a release needs a line here, and then counts only if it is not at its default.
"""

from typing import Any

_DEFAULTS: dict[str, dict[str, Any]] = {
    "ModelSettings": {"extra_body": None, "extra_headers": None},
    "AgentDefinition": {
        "output_retries": 0,
        "continue_with_last_agent": False,
        "require_named_approver": False,
    },
}
_COPIES_OF_SETTINGS = ("_declared", "_resolved")


def without_added_defaults(cls: type, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of an instance of this class, less those that were added and are at their default."""
    ours = (
        base for base in cls.__mro__ if base.__name__ in _DEFAULTS and base.__module__.startswith("papayya.")
    )
    if (base := next(ours, None)) is None:
        return fields
    defaults = _DEFAULTS[base.__name__]
    return {
        name: without_added_defaults(cls, value) if name in _COPIES_OF_SETTINGS else value
        for name, value in fields.items()
        if name not in defaults or value != defaults[name]
    }
