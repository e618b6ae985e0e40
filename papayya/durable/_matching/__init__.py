"""Matches the calls of a resumed body to the steps that were recorded before."""
