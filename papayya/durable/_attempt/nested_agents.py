from contextlib import AbstractContextManager
from typing import Any


def joined(attempt: Any, id: str, agent: str, limits: Any) -> AbstractContextManager[None]:  # TEMP
    return attempt.nested_agent(id, agent, limits)  # type: ignore[no-any-return]
