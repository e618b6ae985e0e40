"""Reads what providers say about their rate limits, and what a request counts against them."""
