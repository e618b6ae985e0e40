"""Imports the libraries that only some users install."""

import importlib
from typing import Any

from papayya.errors import InputError

_PACKAGES = {"excel": "openpyxl xlsxwriter", "parquet": "pyarrow"}


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import a module of one of papayya's extras, or raise `InputError` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise InputError(
            f"{purpose} needs the {extra} extra. Run `pip install {_PACKAGES[extra]}`."
        ) from None
