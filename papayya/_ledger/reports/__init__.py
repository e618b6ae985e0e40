"""Summaries of runs, and clusters of the items that need a person."""
