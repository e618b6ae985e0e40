"""Reads and writes the rows of items, runs, steps and approvals."""
