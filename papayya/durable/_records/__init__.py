"""The stored and returned forms of steps, items and failures."""
