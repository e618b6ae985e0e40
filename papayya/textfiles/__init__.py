"""Reads text as people save it."""
