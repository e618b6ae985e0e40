"""Finds out whether the ledger can be written to."""

import sqlalchemy as sa

from papayya._ledger.tables import identity


def rewrite_identity(db: sa.Connection) -> None:
    """Make a write that changes nothing."""
    db.execute(identity.update().values(id=identity.c.id))
