"""Real servers for the tests of any folder, started once by the launcher's own parts.

`postgres` is a fresh, provisioned database for one test, and `module_postgres` one for a whole module. Each service
has its role, its schema and the kernel's tables there, in the embedded profile:

    async def test_something(postgres):
        async with Database(postgres.url("runtime"), "runtime") as database: ...
        psycopg.connect(postgres.admin_url)

`kafka` is PostgreSQL, a broker and Debezium on Kafka Connect, without the services. The session shares it, so a test
keeps to a tenant and a consumer group of its own. It has `url(service)`, `admin_url`, `bootstrap` and `options`, and
`kill(name)` sends SIGKILL to `postgres`, `kafka` or `connect`, which then comes back.
"""

import asyncio
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from surerun_cli.stack import java, services
from surerun_cli.stack import postgres as postgres_server
from surerun_cli.stack.children import Children
from surerun_cli.stack.health import SERVING, health_of
from surerun_cli.stack.home import Home
from surerun_cli.stack.plan import Plan, Servers
from surerun_cli.stack.ports import Claims
from surerun_cli.stack.records import Record
from surerun_cli.stack.supervisor import supervise
from surerun_kernel.provisioning import Installation, provision

os.environ["SURERUN_LOCAL_SERVING"] = "engine"  # a test that wants Ray asks for it, in a network namespace


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps on one worker the tests that share a stack, and otherwise those of one file."""
    for item in items:
        profile = item.callspec.params.get("cluster") if hasattr(item, "callspec") else None
        item.add_marker(pytest.mark.xdist_group(profile if isinstance(profile, str) else item.path.stem))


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
        def new():
            name = f"test_{secrets.token_hex(6)}"
            installation = Installation(postgres_server.admin_url(home, port, name), secrets.token_hex())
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


class KafkaServers:
    def __init__(self, home, plan):
        self.home, self.plan = home, plan
        installation = services.installation_of(home, plan)
        self.url, self.admin_url = installation.url, installation.admin_url
        self.bootstrap, self.options = plan.kafka, services.kafka_options(plan)

    def kill(self, name):
        Record.read(self.home, name).process().kill()

    def await_serving(self):
        deadline = time.monotonic() + 120
        for name in self.plan.processes:
            while (health := health_of(self.home, self.plan, name)) != SERVING:
                assert time.monotonic() < deadline, f"{name}: {health}. See {self.home.logs}."
                time.sleep(0.25)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("kafka")).create()
    postgres_server.install()
    java.install()
    loop = asyncio.new_event_loop()
    with Claims() as claims, Children(home) as children, ThreadPoolExecutor(1) as thread:
        ports = {name: claims.take_any() for name in ("postgres", "kafka", "kafka-controller", "connect")}
        servers = KafkaServers(home, Plan("kafka", {}, ports, Servers()))
        work = loop.create_task(supervise(home, servers.plan, children))
        supervising = thread.submit(loop.run_until_complete, work)
        try:
            servers.await_serving()
            yield servers
        finally:
            loop.call_soon_threadsafe(work.cancel)
            with suppress(asyncio.CancelledError):
                supervising.result()
    loop.close()
