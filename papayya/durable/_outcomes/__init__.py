"""Decides whether a step's result worked, or is degraded."""
