"""Small helpers and names that any other part may use."""
