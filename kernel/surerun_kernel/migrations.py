"""Brings a service's schema up to date.

A folder holds numbered migrations, which run once, and `functions.sql`, which runs again whenever it changes.
Everything, bookkeeping included, is one transaction: a process killed midway leaves nothing half done.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psycopg import AsyncConnection

KERNEL = {"kernel": Path(__file__).parent / "sql"}


class SchemaTooNew(RuntimeError):
    pass


async def migrate(connection: AsyncConnection[Any], folders: Mapping[str, Path]) -> None:
    """Applies `folders`, by label and in order, to the connection's current schema."""
    scripts = {
        f"{label}/{path.name}": path for label, folder in folders.items() for path in sorted(folder.glob("*.sql"))
    }
    async with connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext(current_schema()))")
        await connection.execute("CREATE TABLE IF NOT EXISTS migrations (name text PRIMARY KEY, digest text NOT NULL)")
        applied = dict(await (await connection.execute("SELECT name, digest FROM migrations")).fetchall())
        if unknown := sorted(name for name in applied.keys() - scripts if name.partition("/")[0] in folders):
            raise SchemaTooNew(f"A newer Surerun has migrated this database ({unknown[-1]}). Upgrade this one.")
        for name, path in scripts.items():
            script = path.read_bytes()
            digest = hashlib.sha256(script).hexdigest()
            if name not in applied or (path.name == "functions.sql" and applied[name] != digest):
                await connection.execute(script, prepare=False)
                await connection.execute(
                    "INSERT INTO migrations VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET digest = excluded.digest",
                    (name, digest),
                )
