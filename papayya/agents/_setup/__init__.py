"""Checks and resolves the settings of an agent when it is constructed."""
