"""Keeps sessions and locks in papayya's own tables."""
