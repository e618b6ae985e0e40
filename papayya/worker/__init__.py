"""The processes: a host of items, the worker built on it, and the embedded Temporal server."""
