import asyncio
import json

import pytest

from surerun import AsyncClient

pytestmark = pytest.mark.profile("embedded")

OWNED = "SELECT count(*) FROM runtime.runs WHERE tenant = %s AND owner IS NOT NULL"


async def test_a_quota_holds_across_replicas_and_keeps_no_other_tenant_waiting(
    cluster, tenant, client, stranger, backends, sql
):
    await tenant.deploy(model := backends.model("Done."))
    await stranger.deploy(backends.model("Quiet."))
    done = cluster.command("tenant", "update", tenant.name, "--max-concurrent-runs", "3", "--json")
    assert json.loads(done.stdout)["max_concurrent_runs"] == 3

    hold = model.hold()
    runs = await asyncio.gather(*(client.submit("app", f"m{number}") for number in range(20)))
    await hold.reached(3)
    statuses = {run.id: (await client.get(run.id)).status for run in runs}
    queued = [run for run, status in statuses.items() if status == "queued"]
    assert (await client.cancel(queued[-1])).status == "cancelled"
    assert (await stranger.client.run("app", "Hello")).output == "Quiet."
    assert (len(queued), len(model.requests), sql(OWNED, tenant.name)) == (17, 3, [(3,)])

    hold.release()
    ended = await asyncio.gather(*(client.wait(run.id) for run in runs))
    assert [run.status for run in ended].count("succeeded") == len(model.requests) == 19


async def test_a_run_that_waits_holds_no_worker_and_none_of_the_quota(cluster, tenant, client, backends, sql):
    await tenant.deploy(model := backends.model("Done."))
    async with AsyncClient(cluster.connection.grpc, cluster.connection.operator_key) as operator:
        await operator.update_tenant(tenant.name, max_concurrent_runs=1)
    model.fail(429, retry_after=50, input="waits")
    waiting = await tenant.reaches((await client.submit("app", "waits")).id, "retry_wait")
    assert sql(OWNED, tenant.name) == [(0,)]
    assert (await client.run("app", "goes")).output == "Done."
    assert (await client.cancel(waiting.id)).status == "cancelled"
