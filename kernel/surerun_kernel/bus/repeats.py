"""Envelopes that were published once more, and are not kept."""

from datetime import timedelta

from surerun_kernel.database import Database

PRUNE_SECONDS = 300
_KEPT_FOR = timedelta(hours=1)


async def prune(database: Database) -> None:
    """Loses nothing: Debezium reads the write-ahead log, and an embedded consumer finds each original in `events`."""
    await database.fetch("DELETE FROM repeats WHERE created_at < now() - %s", (_KEPT_FOR,))
