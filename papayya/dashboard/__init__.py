"""The dashboard that `papayya ui` serves. It parses requests and renders pages; the client does the rest."""

import papayya.serve  # noqa: F401  # It explains a missing `serve` extra.
from papayya.dashboard.app import create_dashboard

__all__ = ["create_dashboard"]
