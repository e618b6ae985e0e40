"""Runs the ledger's operations on SQLite or Postgres."""
