"""Integration tests: real processes and real PostgreSQL, reached as users reach them.

A test that uses a fixture below runs once in each profile, unless `@pytest.mark.profile("kafka")` (or `"embedded"`)
names one. Each profile's stack starts once, and `-k embedded` or `-k kafka` selects it.

| Fixture | Is |
|---|---|
| `cluster` | the session's `LocalCluster`, with two runtimes; `cluster.command("runs", "list")` runs `surerun` on it |
| `tenant` | a new `Tenant`: its `name`, its admin `key`, `client`, `http`, `deploy`, `reaches` and `events` |
| `client`, `http` | that tenant's `AsyncClient`, and its aiohttp session for paths such as `/v1/runs` |
| `stranger` | a second new `Tenant` |
| `backends` | the session's scripted models and tools; their faults end with the test |
| `sql` | `sql(query, *parameters)` gives the rows, as the database's administrator |

    async def test_a_tool_is_called(tenant, client, backends):
        ticket = backends.tool("ticket")
        await tenant.deploy(backends.model(call("ticket", account="a1"), "Done."), ticket, steps=5)
        assert (await client.run("app", "Help")).output == "Done."
        assert [effect.arguments for effect in ticket.effects] == [{"account": "a1"}]

A test fails if a service logged an error meanwhile that no `@pytest.mark.logs_error(PATTERN)` foresees. A test that
kills or pauses a process must leave the stack serving.
"""

import json
import re
import sys
from pathlib import Path

import psycopg
import pytest

from surerun_harness.clusters.local import LocalCluster
from surerun_harness.drills.oracles import Logs
from surerun_harness.scripted import Backends
from surerun_harness.tenants import new_tenant

MCP_COMMANDS = json.dumps({"shop": [sys.executable, str(Path(__file__).parent / "samples" / "mcp_shop.py")]})
PROFILES = ("embedded", "kafka")


def pytest_configure(config):
    config.addinivalue_line("markers", "profile(name): runs in this profile alone")
    config.addinivalue_line("markers", "logs_error(pattern): a service may log an error that matches")


def pytest_generate_tests(metafunc):
    if "cluster" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("profile")
        metafunc.parametrize("cluster", only.args if only else PROFILES, indirect=True, scope="session")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Tests without a stack come first, and then each profile's, in the order in which they are written."""
    written = {item: position for position, item in enumerate(items)}

    def place(item):
        profile = item.callspec.params.get("cluster") if hasattr(item, "callspec") else None
        return (1 + PROFILES.index(profile), written[item]) if profile in PROFILES else (0, 0)

    yield
    items.sort(key=place)


@pytest.fixture(scope="session")
def cluster(request):
    with LocalCluster(
        kafka=request.param == "kafka", scale={"runtime": 2}, SURERUN_MCP_COMMANDS=MCP_COMMANDS
    ) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _no_unforeseen_errors(request):
    if "cluster" not in request.fixturenames:
        yield
        return
    logs = Logs(request.getfixturevalue("cluster"))
    yield
    foreseen = [marker.args[0] for marker in request.node.iter_markers("logs_error")]
    errors = [error for error in logs.errors() if not any(re.search(pattern, error) for pattern in foreseen)]
    if errors:
        pytest.fail("\n".join([f"{len(errors)} error(s) were logged:", *errors[:3]]), pytrace=False)


@pytest.fixture(scope="session")
def _backends():
    with Backends() as backends:
        yield backends


@pytest.fixture
def backends(_backends):
    yield _backends
    _backends.heal()


@pytest.fixture
async def tenant(cluster):
    async with new_tenant(cluster) as tenant:
        yield tenant


@pytest.fixture
async def stranger(cluster):
    async with new_tenant(cluster) as tenant:
        yield tenant


@pytest.fixture
def client(tenant):
    return tenant.client


@pytest.fixture
def http(tenant):
    return tenant.http


@pytest.fixture
def sql(cluster):
    def rows(query, *parameters):
        with psycopg.connect(cluster.connection.database, autocommit=True) as connection:
            cursor = connection.execute(query, parameters or None)
            return [] if cursor.description is None else cursor.fetchall()

    return rows
