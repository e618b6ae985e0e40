"""Paces model requests to providers' rate limits, and waits out their outages, across all processes."""
