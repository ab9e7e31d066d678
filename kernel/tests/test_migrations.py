import asyncio
import secrets

import pytest

from surerun_kernel.database import Database
from surerun_kernel.errors import Unavailable
from surerun_kernel.migrations import SchemaTooNew, migrate

FIRST = "CREATE TABLE notes (text text); INSERT INTO notes VALUES ('100% first');"


class Schema:
    """An empty schema, and a folder of scripts for it."""

    def __init__(self, database, folder):
        self.fetch = database.fetch
        self._database = database
        self._folder = folder

    async def migrate(self, scripts, label="service"):
        folder = self._folder / secrets.token_hex(4)
        folder.mkdir()
        for name, script in scripts.items():
            (folder / name).write_text(script)
        async with self._database.dedicated() as connection:
            await migrate(connection, {label: folder})

    async def notes(self):
        return [row.text for row in await self.fetch("SELECT text FROM notes ORDER BY ctid")]


@pytest.fixture
async def schema(module_postgres, tmp_path):
    name = f"schema_{secrets.token_hex(4)}"
    async with Database(module_postgres.admin_url, name) as database:
        await database.fetch(f"CREATE SCHEMA {name}")
        yield Schema(database, tmp_path)


def note(text):
    return f"INSERT INTO notes VALUES ('{text}');"


async def test_migrations_run_in_order_and_once(schema):
    scripts = {"0002_more.sql": note("second"), "0001_notes.sql": FIRST}
    await schema.migrate(scripts)
    await schema.migrate(scripts | {"0003_more.sql": note("third")})

    assert await schema.notes() == ["100% first", "second", "third"]


async def test_functions_follow_the_migrations_and_run_again_only_when_they_change(schema):
    for version in ("one", "one", "two"):
        await schema.migrate({"functions.sql": note(version), "0001_notes.sql": FIRST})

    assert await schema.notes() == ["100% first", "one", "two"]


async def test_replicas_that_start_together_migrate_once(schema):
    scripts = {"0001_notes.sql": f"{FIRST} SELECT pg_sleep(0.2);"}
    await asyncio.gather(*(schema.migrate(scripts) for _ in range(5)))

    assert await schema.notes() == ["100% first"]


async def test_a_failure_undoes_the_whole_upgrade_and_a_mended_one_goes_through(schema):
    await schema.migrate(installed := {"0001_notes.sql": FIRST})
    upgrade = installed | {"0002_more.sql": note("second")}

    with pytest.raises(RuntimeError, match="no_such_table"):
        await schema.migrate(upgrade | {"0003_broken.sql": f"{note('half')} DROP TABLE no_such_table;"})
    assert await schema.notes() == ["100% first"]

    await schema.migrate(upgrade | {"0003_broken.sql": note("mended")})
    assert await schema.notes() == ["100% first", "second", "mended"]


async def test_a_connection_lost_midway_leaves_nothing_behind(schema):
    with pytest.raises(Unavailable):
        await schema.migrate({"0001_notes.sql": FIRST, "0002_die.sql": "SELECT pg_terminate_backend(pg_backend_pid())"})

    assert await schema.fetch("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()") == []


async def test_an_older_version_refuses_a_newer_schema_and_leaves_its_functions_alone(schema):
    await schema.migrate({"0001_notes.sql": FIRST, "0002_more.sql": note("second"), "functions.sql": note("new")})

    with pytest.raises(SchemaTooNew, match=r"service/0002_more\.sql.*Upgrade"):
        await schema.migrate({"0001_notes.sql": FIRST, "functions.sql": note("old")})
    assert await schema.notes() == ["100% first", "second", "new"]


async def test_folders_that_share_a_schema_are_numbered_apart(schema):
    await schema.migrate({"0001_notes.sql": FIRST}, "kernel")
    await schema.migrate({"0001_notes.sql": note("second")})

    assert await schema.notes() == ["100% first", "second"]
