"""Counts what the model requests of each step cost, and records what was said in them."""
