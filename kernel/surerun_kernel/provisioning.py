"""Makes what the services need in one PostgreSQL database: a role and a schema each, and the way out for events.

Every step can be repeated, and a run that is cut short is completed by the next.
"""

import hashlib
import hmac
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from psycopg import AsyncConnection
from psycopg.sql import SQL, Identifier, Literal

from surerun_kernel.database import schema_of
from surerun_kernel.errors import Invalid
from surerun_kernel.migrations import KERNEL, migrate
from surerun_kernel.topics import SERVICES

RELAY = "relay"
"""Debezium, which has a role like a service, and no schema."""
PUBLICATION = "surerun"
OUTBOX_TABLES = tuple((schema_of(service), table) for service in SERVICES for table in ("events", "repeats"))

_PUBLISHED_COLUMNS = "position, topic, key, envelope"

Connection = AsyncConnection[Any]


@dataclass(frozen=True, slots=True)
class Installation:
    """One database in one profile, and the names and passwords that follow from that."""

    admin_url: str = field(repr=False)
    secret: str = field(repr=False)
    kafka: bool = False

    @property
    def database(self) -> str:
        return unquote(urlsplit(self.admin_url).path.removeprefix("/"))

    def role(self, service: str) -> str:
        """Roles and slots belong to the whole server, so their names say which database they are for."""
        tag = "" if self.database == "surerun" else f"_{hashlib.sha256(self.database.encode()).hexdigest()[:8]}"
        return f"surerun{tag}_{schema_of(service)}"

    @property
    def slot(self) -> str:
        return self.role(RELAY)

    def password(self, service: str) -> str:
        """Differs by profile, so that a service cannot log in, and write, until its profile has been provisioned."""
        return hmac.digest(self.secret.encode(), f"{self.role(service)}/{self.kafka}".encode(), "sha256").hex()

    def url(self, service: str) -> str:
        admin = urlsplit(self.admin_url)
        netloc = f"{self.role(service)}:{self.password(service)}@{admin.netloc.rpartition('@')[2]}"
        query = [pair for pair in parse_qsl(admin.query) if pair[0] not in ("user", "password")]
        return admin._replace(netloc=netloc, query=urlencode(query, quote_via=quote)).geturl()


async def provision(installation: Installation) -> None:
    """Provisions the existing database of `admin_url`. No service may be running in the other profile."""
    async with await AsyncConnection.connect(installation.admin_url, autocommit=True, connect_timeout=10) as admin:
        await _run(admin, "SELECT pg_advisory_lock(hashtext('surerun provisioning'))")
        async with admin.transaction():
            for service in SERVICES:
                await _make_schema(admin, installation, service)
        if installation.kafka:
            await _open_relay(admin, installation)
        else:
            await _close_relay(admin, installation)
        async with admin.transaction():
            await _share_outboxes(admin, installation)
            for service in SERVICES:
                await _allow_login(admin, installation, service)


class Slot(NamedTuple):
    wal_status: str
    """`reserved` and `extended` are safe, `unreserved` is about to be `lost`."""
    streaming: bool


async def read_slot(installation: Installation) -> Slot | None:
    async with await AsyncConnection.connect(installation.admin_url, autocommit=True, connect_timeout=2) as admin:
        return await _read_slot(admin, installation)


async def _read_slot(admin: Connection, installation: Installation) -> Slot | None:
    query = "SELECT coalesce(wal_status, 'lost'), active FROM pg_replication_slots WHERE slot_name = %s"
    row = await (await admin.execute(query, (installation.slot,))).fetchone()
    return Slot(*row) if row else None


async def _make_schema(admin: Connection, installation: Installation, service: str) -> None:
    role, schema = await _make_role(admin, installation, service), schema_of(service)
    await _run(admin, "CREATE SCHEMA IF NOT EXISTS {} AUTHORIZATION {}", schema, role)
    await _run(admin, "SET LOCAL ROLE {}; SET LOCAL search_path = {}", role, schema)
    await migrate(admin, KERNEL)
    await _run(admin, "RESET ROLE")


async def _make_role(admin: Connection, installation: Installation, service: str) -> str:
    role = installation.role(service)
    if not await _value(admin, "SELECT true FROM pg_roles WHERE rolname = %s", role):
        await _run(admin, "CREATE ROLE {0} NOLOGIN; GRANT {0} TO CURRENT_USER", role)
        await _run(admin, "GRANT CONNECT ON DATABASE {} TO {}", admin.info.dbname, role)
    return role


async def _allow_login(admin: Connection, installation: Installation, service: str) -> None:
    role, password = installation.role(service), installation.password(service)
    verifier = admin.pgconn.encrypt_password(password.encode(), role.encode(), b"scram-sha-256").decode()
    await admin.execute(SQL("ALTER ROLE {} LOGIN PASSWORD {}").format(Identifier(role), Literal(verifier)))


async def _share_outboxes(admin: Connection, installation: Installation) -> None:
    verb, preposition = ("REVOKE", "FROM") if installation.kafka else ("GRANT", "TO")
    for owner in SERVICES:
        for reader in set(SERVICES) - {owner}:
            statements = f"{verb} USAGE ON SCHEMA {{0}} {preposition} {{1}};"
            statements += f"{verb} SELECT ON {{0}}.outbox {preposition} {{1}}"
            await _run(admin, statements, schema_of(owner), installation.role(reader))


async def _open_relay(admin: Connection, installation: Installation) -> None:
    """Makes the publication and the slot, and publishes whatever was logged while there was no slot.

    The relay's role can log in exactly when all of that has been done for the present slot.
    """
    if await _value(admin, "SHOW wal_level") != "logical":
        raise Invalid("Debezium needs logical decoding. Set wal_level = logical in PostgreSQL, and restart it.")
    role = await _make_role(admin, installation, RELAY)
    complete = await _value(admin, "SELECT rolcanlogin FROM pg_roles WHERE rolname = %s", role)
    if complete and (slot := await _read_slot(admin, installation)) and slot.wal_status != "lost":
        await _allow_login(admin, installation, RELAY)
        return
    await _close_relay(admin, installation)
    tables = ", ".join(f"{schema}.{table} ({_PUBLISHED_COLUMNS})" for schema, table in OUTBOX_TABLES)
    await _run(admin, f"CREATE PUBLICATION {PUBLICATION} FOR TABLE {tables} WITH (publish = 'insert')")
    await admin.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", (installation.slot,))
    async with admin.transaction():
        for service in SERVICES:
            await _run(
                admin,
                "INSERT INTO {0}.repeats (topic, key, envelope)"
                " SELECT topic, key, envelope FROM {0}.events ORDER BY position",
                schema_of(service),
            )
        await _run(admin, "ALTER ROLE {} REPLICATION", role)
        await _allow_login(admin, installation, RELAY)


async def _close_relay(admin: Connection, installation: Installation) -> None:
    """Drops the slot, which would otherwise hold on to the write-ahead log."""
    role = installation.role(RELAY)
    if not await _value(admin, "SELECT true FROM pg_roles WHERE rolname = %s", role):
        return
    await _run(admin, "ALTER ROLE {} NOLOGIN", role)
    await admin.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = %s", (role,))
    await admin.execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s",
        (installation.slot,),
    )
    await _run(admin, f"DROP PUBLICATION IF EXISTS {PUBLICATION}")


async def create_database(server_url: str, name: str) -> None:
    """Creates the database unless it exists. `server_url` is an admin URL of any other database on the server."""
    async with await AsyncConnection.connect(server_url, autocommit=True, connect_timeout=10) as admin:
        if not await _value(admin, "SELECT true FROM pg_database WHERE datname = %s", name):
            await _run(admin, "CREATE DATABASE {}", name)
        await _run(admin, "REVOKE ALL ON DATABASE {} FROM PUBLIC", name)


async def _run(admin: Connection, statements: str, *names: str) -> None:
    await admin.execute(SQL(statements).format(*map(Identifier, names)), prepare=False)


async def _value(admin: Connection, query: str, *params: str) -> Any:
    row = await (await admin.execute(query, params)).fetchone()
    return row[0] if row else None
