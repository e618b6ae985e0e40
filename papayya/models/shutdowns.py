"""The days on which providers have said that they will shut models down."""

import datetime
import re

_ANNOUNCED = {
    "2025-07-28": ("o1-preview",),
    "2025-10-27": ("o1-mini",),
    "2026-02-12": ("codex-mini-latest",),
    "2026-02-17": ("chatgpt-4o-latest",),
    "2026-03-26": ("gpt-4-turbo-preview",),
    "2026-05-07": ("gpt-4o-audio-preview", "gpt-4o-mini-audio-preview"),
    "2026-07-23": (
        *("gpt-5.1-codex", "gpt-5.1-chat-latest", "gpt-5-chat-latest"),
        *("gpt-4o-search-preview", "gpt-4o-mini-search-preview"),
    ),
    "2026-08-10": ("gpt-5.3-chat-latest", "gpt-5.2-chat-latest"),
    "2026-10-23": (
        *("gpt-4.1-nano", "o4-mini", "o3-mini", "o1", "gpt-4o-2024-05-13"),
        *("gpt-4-turbo", "gpt-4", "gpt-3.5-turbo"),
    ),
    "2026-12-11": ("gpt-5", "gpt-5-mini", "gpt-5-nano", "o3"),
    "2027-01-14": ("gpt-4.1", "gpt-4.1-mini", "gpt-4o", "gpt-4o-mini"),
    "2027-01-20": ("gpt-audio-mini",),
    "2027-01-22": ("claude-opus-4-5",),
    "2027-04-01": ("gpt-5.4-nano", "gpt-5.1"),
}
"""From the deprecation notices in the `openai` 3.76 and `anthropic` 2.25 packages."""
_BY_MODEL = {
    model: datetime.date.fromisoformat(day) for day, models in _ANNOUNCED.items() for model in models
}
_SNAPSHOT = re.compile(r"-\d{4}-?\d\d-?\d\d$")
_LLAMA_API_CLOSED = datetime.date(2026, 7, 6)


def shutdown_date(model: str, base_url: str = "") -> datetime.date | None:
    """The day that the model stops, or stopped, being served. It is `None` if none has been announced."""
    if base_url.startswith("https://api.llama.com"):
        return _LLAMA_API_CLOSED
    name = model.lower().rpartition("/")[2]
    return _BY_MODEL.get(name) or _BY_MODEL.get(_SNAPSHOT.sub("", name))
