"""Checks for the libraries that only some users install."""

import importlib.util

from papayya.errors import InputError

_PACKAGES = {"excel": "openpyxl xlsxwriter", "parquet": "pyarrow"}


def require_extra(package: str, extra: str, purpose: str) -> None:
    """Raise `InputError`, with the command that installs it, if a package of one of the extras is missing."""
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{purpose} needs the {extra} extra. Run `pip install {_PACKAGES[extra]}`.")
