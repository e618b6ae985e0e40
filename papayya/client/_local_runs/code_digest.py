"""Tells whether a user's code has changed between two runs."""

import contextlib
import sys
from pathlib import Path
from types import ModuleType

from papayya._serialization import digests
from papayya._serialization.class_lookup import is_library
from papayya.durable.agent_spec import AgentSpec


def code_digest(agent: AgentSpec) -> str | None:
    """A digest of the user's own modules beside and below the agent's, or `None` if that has no file.

    It covers their source and their text constants, since a prompt may have been read from a file.
    """
    home = sys.modules.get(getattr(agent.agent_class or agent.fn, "__module__", ""))
    if not (file := getattr(home, "__file__", None)) or home is None:
        return None
    folders = Path(file).absolute().parent, Path.cwd()
    own = {home.__name__: home} | {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and _is_in(module, folders) and not _is_foreign(name)
    }
    return digests.digest([_content_of(own[name]) for name in sorted(own)])


def _is_in(module: ModuleType, folders: tuple[Path, ...]) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and file.startswith(tuple(map(str, folders)))


def _is_foreign(name: str) -> bool:
    return is_library(name) or name.partition(".")[0] in ("papayya", "__main__", "__mp_main__")


def _content_of(module: ModuleType) -> list[object]:
    source = b""
    with contextlib.suppress(OSError):
        source = Path(module.__file__ or "").read_bytes()
    texts = {name: value for name, value in vars(module).items() if type(value) is str and name[:2] != "__"}
    return [source.hex(), texts]
