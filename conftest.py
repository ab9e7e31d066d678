"""Real servers for the tests of any folder, started once by the launcher's own parts.

`postgres` is a fresh, provisioned database for one test, and `module_postgres` one for a whole module. Each service
has its role, its schema and the kernel's tables there, in the embedded profile:

    async def test_something(postgres):
        async with Database(postgres.url("runtime"), "runtime") as database: ...
        psycopg.connect(postgres.admin_url)
"""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from surerun_cli.stack import postgres as postgres_server
from surerun_cli.stack.children import Children
from surerun_cli.stack.home import Home
from surerun_cli.stack.ports import Claims
from surerun_kernel.provisioning import Installation, provision


def _finish(work, seconds=90):
    """Runs a coroutine on a loop of its own, leaving the tests' loops alone."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, asyncio.wait_for(work, seconds)).result()


@pytest.fixture(scope="session")
def new_database(tmp_path_factory):
    """A context manager that gives a provisioned database on the session's server."""
    home = Home(tmp_path_factory.mktemp("postgres")).create()
    with Claims() as claims, Children(home) as children:
        port = claims.take_any()
        children.start(postgres_server.program(home, port, logical=True))

        @contextmanager
        def new(*, kafka=False):
            name = f"test_{secrets.token_hex(6)}"
            installation = Installation(postgres_server.admin_url(home, port, name), secrets.token_hex(), kafka)
            _finish(postgres_server.await_database(home, port, name))
            _finish(provision(installation))
            yield installation
            with psycopg.connect(postgres_server.admin_url(home, port, "postgres"), autocommit=True) as admin:
                admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])

        yield new


@pytest.fixture
def postgres(new_database):
    with new_database() as installation:
        yield installation


@pytest.fixture(scope="module")
def module_postgres(new_database):
    with new_database() as installation:
        yield installation
