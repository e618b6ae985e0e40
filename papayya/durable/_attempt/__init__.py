"""One attempt at an item: one pass of its body, its limits, its backend, and how it ends."""
