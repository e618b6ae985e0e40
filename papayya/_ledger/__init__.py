"""The ledger: one schema and one set of operations for SQLite and Postgres.

An operation is a plain function of a SQLAlchemy connection. `Ledger.read` and `Ledger.write` run it
in the background and return a future, so threads and event loops share the same code.
"""
