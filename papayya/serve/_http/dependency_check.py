"""Importing this module raises `SetupError` if the `serve` extra is not installed."""

import importlib.util

from papayya.errors import SetupError

if not all(map(importlib.util.find_spec, ("fastapi", "jinja2", "uvicorn"))):
    raise SetupError(
        "The server and the dashboard need the serve extra. Run `pip install fastapi jinja2 uvicorn`."
    )
