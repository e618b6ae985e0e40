"""Durable AI agents and LLM batch jobs on Temporal."""

import lazy_loader

# The exports are listed in `__init__.pyi`. Each is imported on first use, so that programs start quickly.
__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)

# A star import must not hide the built-in `map` and `iter`.
__all__ = sorted(set(_exports) - {"map", "iter", "compact", "memory", "tracing"})
