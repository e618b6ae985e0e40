"""Runs one step, with its retries."""
