"""The folder that papayya's relative paths start from."""

import os
from pathlib import Path

from papayya.errors import UserError

__all__ = ["use"]

_roots: list[Path] = []


def use(root: str | os.PathLike[str]) -> None:
    """Anchor the home folder, a SQLite file and a knowledge directory here, wherever the process starts.

    Call it once, before anything is run. Without it they follow the working directory.
    """
    path = Path(root).expanduser().resolve()
    if not path.is_dir():
        raise UserError(
            f"The project's root must be a folder, and {path} is none. Pass Path(__file__).parent."
        )
    if _roots and _roots[0] != path:
        raise UserError(
            f"This process already has the project root {_roots[0]}, so it cannot use {path} too."
        )
    _roots[:] = [path]


def locate(path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser()
    return (_roots[0] / given if _roots else given).absolute()
