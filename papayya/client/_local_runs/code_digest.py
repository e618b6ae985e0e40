"""Tells whether a user's code, or a file that it may read a prompt from, has changed between two runs."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from papayya._serialization import digests
from papayya._serialization.class_lookup import is_library
from papayya.durable.agent_spec import AgentSpec

_SETTINGS = (".txt", ".md", ".j2", ".jinja", ".jinja2", ".tmpl", ".prompt", ".yaml", ".yml", ".toml", ".json")
_MAX_FILES = 20_000


def code_digest(agent: AgentSpec) -> str | None:
    """A digest of the source of the user's own modules, then a colon and a digest of their constants.

    It is `None` if the agent's module has no file, as in a notebook.
    """
    if (home := _home_of(agent)) is None:
        return None
    folders = tuple(map(str, _folders_of(home)))
    own = {home.__name__: home} | {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and str(vars(module).get("__file__")).startswith(folders)
        and not _is_foreign(name)
    }
    modules = [own[name] for name in sorted(own)]
    return ":".join(digests.digest([*map(part, modules)]) for part in (_source_of, _constants_of))


def has_edited_settings(agent: AgentSpec, since: float, source: Path | None) -> bool:
    """Whether a file like a prompt's or a configuration's has been written in the project since then."""
    home = _home_of(agent)
    for number, path in enumerate(each for folder in _folders_of(home) for each in _files_in(folder, source)):
        with contextlib.suppress(OSError):
            if number > _MAX_FILES or (path.name.endswith(_SETTINGS) and path.stat().st_mtime > since):
                return True
    return False


def _files_in(folder: Path, source: Path | None) -> Iterator[Path]:
    for root, folders, files in os.walk(folder):
        is_other = "pyvenv.cfg" in files or Path(root) == source
        folders[:] = (
            [] if is_other else [name for name in folders if name[0] not in "._" and name != "node_modules"]
        )
        yield from (path for name in files if not is_other and (path := Path(root, name)) != source)


def _home_of(agent: AgentSpec) -> ModuleType | None:
    home = sys.modules.get(getattr(agent.agent_class or agent.fn, "__module__", ""))
    return home if getattr(home, "__file__", None) else None


def _folders_of(home: ModuleType | None) -> set[Path]:
    return {Path.cwd(), *([Path(home.__file__ or "").absolute().parent] if home else [])}


def _is_foreign(name: str) -> bool:
    return is_library(name) or name.partition(".")[0] in ("papayya", "__main__", "__mp_main__")


def _source_of(module: ModuleType) -> str:
    with contextlib.suppress(OSError):
        return Path(module.__file__ or "").read_bytes().hex()
    return ""


def _constants_of(module: ModuleType) -> dict[str, str]:
    """A constant may have come from a file or from the environment."""
    found = {}
    for name, value in list(vars(module).items()):
        if type(value) in (str, int, float, bool, list, tuple, dict) and not name.startswith("__"):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                found[name] = digests.digest(json.dumps(value, default=lambda part: type(part).__name__))
    return found
