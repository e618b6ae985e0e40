"""Brings a ledger's tables up to this version's schema, and checks that they can be written to."""

import uuid
from pathlib import Path

import sqlalchemy as sa

from papayya._ledger.fleet_tables import readers
from papayya._ledger.tables import identity, upsert_row
from papayya.errors import SetupError

HEAD = "0012"
"""The newest revision in `migrations/versions`, repeated here so that opening need not load Alembic."""
OLDEST_READER = "0012"
"""The oldest `HEAD` that can work on this version's ledger. Later revisions only add tables and columns."""

VERSION_TABLE = "papayya_version"
_LOCK_KEY = 0x70617061797961


def current_id(db: sa.Connection, location: str) -> str | None:
    """Return the ledger's id, or `None` if the ledger needs upgrading first."""
    if not sa.inspect(db).has_table(VERSION_TABLE):
        return None
    version = db.scalar(sa.select(sa.table(VERSION_TABLE, sa.column("version_num"))))
    if version is None or version < HEAD:
        return None
    if version > HEAD and not _allows_this_version(db, version):
        raise SetupError(
            f"The ledger at {location} was written by a newer papayya (its format is {version}; this version "
            f"reads up to {HEAD}). It has not been changed. Upgrade papayya to use it."
        )
    ledger_id: str | None = db.scalar(sa.select(identity.c.id))
    return ledger_id


def _allows_this_version(db: sa.Connection, version: str) -> bool:
    oldest: str | None = db.scalar(sa.select(readers.c.oldest).filter_by(format=version))
    return oldest is not None and oldest <= HEAD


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
    upsert_row(db, readers, {"format": HEAD, "oldest": OLDEST_READER})
    if not (ledger_id := db.scalar(sa.select(identity.c.id))):
        ledger_id = str(uuid.uuid4())
        db.execute(identity.insert(), {"id": ledger_id})
    return ledger_id


def probe_write(db: sa.Connection) -> None:
    """Make a write that changes nothing, to find out whether the ledger can be written to."""
    db.execute(identity.update().values(id=identity.c.id))
