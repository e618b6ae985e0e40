"""One pass of a body over an item, and how it ends."""
