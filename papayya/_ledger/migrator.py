"""Brings a ledger's tables up to this version's schema, and checks that they can be written to."""

import uuid
from pathlib import Path

import sqlalchemy as sa

from papayya._ledger.tables import identity
from papayya.errors import SetupError

HEAD = "0012"
"""The newest revision in `migrations/versions`, repeated here so that opening need not load Alembic."""

VERSION_TABLE = "papayya_version"
_LOCK_KEY = 0x70617061797961


def current_id(db: sa.Connection, location: str) -> str | None:
    """Return the ledger's id, or `None` if the ledger needs upgrading first."""
    if not sa.inspect(db).has_table(VERSION_TABLE):
        return None
    version = db.scalar(sa.select(sa.table(VERSION_TABLE, sa.column("version_num"))))
    if version is not None and version > HEAD:
        raise SetupError(
            f"The ledger at {location} was written by a newer papayya (its format is {version}; this version "
            f"reads up to {HEAD}). It has not been changed. Upgrade papayya to use it."
        )
    return db.scalar(sa.select(identity.c.id)) if version == HEAD else None


def upgrade(db: sa.Connection, location: str) -> str:
    """Apply the missing migrations in one transaction, and return the ledger's id."""
    from alembic import command, config  # Slow to import, and rarely needed.

    if db.dialect.name == "postgresql":
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.cast(_LOCK_KEY, sa.BigInteger))))
    if ledger_id := current_id(db, location):
        return ledger_id
    settings = config.Config(attributes={"connection": db})
    settings.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    command.upgrade(settings, HEAD)
    if not (ledger_id := db.scalar(sa.select(identity.c.id))):
        ledger_id = str(uuid.uuid4())
        db.execute(identity.insert(), {"id": ledger_id})
    return ledger_id


def probe_write(db: sa.Connection) -> None:
    """Make a write that changes nothing, to find out whether the ledger can be written to."""
    db.execute(identity.update().values(id=identity.c.id))
