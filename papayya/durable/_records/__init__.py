"""The stored forms of steps, items and failures."""
