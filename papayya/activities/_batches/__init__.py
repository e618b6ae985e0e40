"""Sends a run's stored requests to providers in batches, and records the results."""
