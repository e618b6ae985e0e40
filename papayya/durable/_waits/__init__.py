"""Waiting for timers, events, approvals and child items, and the stream that others follow meanwhile."""
