"""The folder that papayya's relative paths start from."""

import os
from pathlib import Path

from papayya import _runtime
from papayya.errors import UserError

__all__ = ["use"]


def use(root: str | os.PathLike[str]) -> None:
    """Set the folder that relative paths start from, so that they do not depend on the working directory.

    It applies to the home folder (`.papayya`), a SQLite file and a knowledge directory. Call it once,
    before anything runs, usually as `papayya.project.use(Path(__file__).parent)`.

    Raises:
        UserError: The path is not a folder, or the process already has another root.
    """
    path = Path(root).expanduser().resolve()
    if not path.is_dir():
        raise UserError(
            f"The project's root must be a folder, and {path} is none. Pass Path(__file__).parent."
        )
    runtime = _runtime.current()
    if runtime.root not in (None, path):
        raise UserError(
            f"This process already has the project root {runtime.root}, so it cannot use {path} too."
        )
    runtime.root = path


def locate(path: str | os.PathLike[str]) -> Path:
    """The absolute form of a path, which starts from the project's root if it is relative."""
    return Path(_runtime.current().root or "", Path(path).expanduser()).absolute()
