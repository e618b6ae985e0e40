"""The embedded Temporal server, which runs when no other is configured."""
