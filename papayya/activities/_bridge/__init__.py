"""Connects a running body to its item's workflow. Start with `temporal_backend`."""
