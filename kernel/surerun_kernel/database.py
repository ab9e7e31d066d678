"""Connections to a service's own PostgreSQL schema."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import orjson
import psycopg
from psycopg import AsyncConnection
from psycopg.rows import namedtuple_row
from psycopg.types.json import set_json_dumps, set_json_loads
from psycopg_pool import AsyncConnectionPool

from surerun_kernel.errors import Invalid, Unavailable

Params = Sequence[Any] | Mapping[str, Any]

# Plans are cached while tables are still small, and would otherwise go on scanning them once they are large.
# A process that is paused inside a transaction must not keep its locks.
_OPTIONS = "-c enable_seqscan=off -c jit=off -c idle_in_transaction_session_timeout=10s -c timezone=UTC"

set_json_dumps(lambda value: orjson.dumps(value, default=str))
set_json_loads(orjson.loads)


def schema_of(service: str) -> str:
    return service.replace("-", "_")


class Database:
    """A small pool. Statements commit by themselves unless they run inside `transaction`.

    Losing the server raises `Unavailable`, and the statement may have committed nonetheless.
    """

    def __init__(self, url: str, service: str, *, size: int = 6) -> None:
        self._url = url
        self._arguments: dict[str, Any] = {
            "autocommit": True,
            "prepare_threshold": 0,
            "row_factory": namedtuple_row,
            "connect_timeout": 5,
            "application_name": f"surerun-{service}",
            "options": f"-c search_path={schema_of(service)} {_OPTIONS}",
        }
        self._pool: AsyncConnectionPool[AsyncConnection[Any]] = AsyncConnectionPool(
            url, kwargs=self._arguments, min_size=1, max_size=size, open=False, timeout=5, reconnect_timeout=1
        )

    async def __aenter__(self) -> "Database":
        await self._pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close(timeout=1)

    async def fetch(self, query: str, params: Params = ()) -> list[Any]:
        """Runs one statement and returns its rows, if it has any, as named tuples."""
        try:
            connection = await self._pool.getconn()
            try:
                return await fetch(connection, query, params)
            finally:
                await self._pool.putconn(connection)
        except psycopg.Error as error:
            raise await self._translate(error) from error

    async def first(self, query: str, params: Params = ()) -> Any:
        rows = await self.fetch(query, params)
        return rows[0] if rows else None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[AsyncConnection[Any]]:
        try:
            async with self._pool.connection() as connection, connection.transaction():
                yield connection
        except psycopg.Error as error:
            raise await self._translate(error) from error

    @asynccontextmanager
    async def dedicated(self) -> AsyncIterator[AsyncConnection[Any]]:
        """A connection outside the pool, for work that keeps one for long."""
        try:
            async with await AsyncConnection.connect(self._url, **self._arguments) as connection:
                yield connection
        except psycopg.Error as error:
            raise await self._translate(error) from error

    async def _translate(self, error: psycopg.Error) -> Exception:
        # psycopg counts a value past a limit as operational, but trying it again can never help.
        if isinstance(error, psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
            return Invalid(f"A value cannot be stored: {str(error).splitlines()[0]}.")
        if isinstance(error, psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout):
            await self._pool.check()  # the other connections are likely to be broken too
            return Unavailable(f"PostgreSQL cannot be reached ({str(error).splitlines()[0]}). Try again shortly.")
        return RuntimeError(f"PostgreSQL refused a statement: {error}")


async def fetch(connection: AsyncConnection[Any], query: str, params: Params = ()) -> list[Any]:
    cursor = await connection.execute(query, params, binary=True)
    return await cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []
