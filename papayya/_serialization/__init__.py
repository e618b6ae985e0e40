"""Turns Python values into JSON and back, and identifies them by their content."""
