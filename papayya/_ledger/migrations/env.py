"""Alembic's entry point. `papayya._ledger.migrator` supplies the connection and owns the transaction."""

from alembic import context

from papayya._ledger.migrator import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
