"""Connects a running body to its item's workflow."""
