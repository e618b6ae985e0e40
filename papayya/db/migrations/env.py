"""Alembic's entry point. `papayya.db.migrate` supplies the connection and owns the transaction."""

from alembic import context

from papayya.db.migrate import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
