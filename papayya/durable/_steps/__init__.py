"""Defines steps, and runs and retries their calls."""
