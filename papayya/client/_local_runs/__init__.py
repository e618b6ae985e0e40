"""Runs whose items the calling process hosts: `map`, `iter`, `papayya run` and local replays."""
