"""The client's operations: `client.items`, `client.runs` and the others."""
