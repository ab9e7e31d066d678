"""The drills, and the crash of each process with 50 runs in flight."""

from functools import partial

import pytest

from surerun_harness.drills import DRILLS, Drill, chaos
from surerun_harness.drills.boundaries import Crash, crash_at
from surerun_harness.drills.crash import crash
from surerun_harness.drills.faults import Fault
from surerun_kernel.leases import LEASE_SECONDS

LOADED_MACHINE_SECONDS = 15
"""Runs move again within 5 s, which `surerun drill R01` measures. This only tells that from waiting out a timeout."""


@pytest.mark.parametrize("id", ["P01", "P03", "P11"])
async def test_the_drill_passes(cluster, id):
    result = await DRILLS[id].run(cluster)
    assert result.passed, (result.error, result.violated)


@pytest.mark.profile("embedded")
async def test_tenants_with_the_same_ids_stay_apart(cluster):
    result = await DRILLS["P09"].run(cluster)
    assert result.passed, (result.error, result.violated)


@pytest.mark.profile("embedded")
async def test_a_crash_at_the_edge_of_a_commit_is_reconciled(cluster):
    crashes = [
        Crash("runtime", "before", "result"),
        Crash("model-gateway", "after", "reservation"),
        Crash("tool-gateway", "after", "intent"),
        Crash("tool-gateway", "before", "outcome", "looked_up"),
    ]
    result = await Drill("P02", "A few of its crashes", partial(crash_at, crashes)).run(cluster)
    assert result.passed, (result.error, result.violated)


@pytest.mark.profile("embedded")
async def test_a_short_storm_loses_no_run_and_repeats_no_effect(cluster, monkeypatch):
    monkeypatch.setattr(chaos, "draw", lambda *_: [Fault("runtime", LEASE_SECONDS + 1), Fault("tool-gateway", 0)])
    result = await DRILLS["CHAOS"].run(cluster, size=2 * chaos.RUNS_FOR_EACH_FAULT)
    assert result.passed, (result.error, result.violated)


async def survive(cluster, service):
    result = await Drill(service, f"Kill {service}", partial(crash, service)).run(cluster)
    assert result.passed, (result.error, result.violated)
    return result.measurements


async def test_runs_move_again_soon_after_every_runtime_is_killed(cluster):
    assert (await survive(cluster, "runtime"))["longest_stall_seconds"] < LOADED_MACHINE_SECONDS


@pytest.mark.parametrize("service", ["control", "model-gateway", "postgres"])
async def test_a_killed_process_loses_no_run_and_repeats_no_step(cluster, service):
    assert (await survive(cluster, service))["runs_needing_attention"] == 0


async def test_a_killed_tool_gateway_leaves_its_open_writes_to_a_person(cluster):
    assert (await survive(cluster, "tool-gateway"))["runs_needing_attention"] > 0


@pytest.mark.profile("kafka")
@pytest.mark.parametrize("service", ["connect", "kafka"])
async def test_a_killed_part_of_the_bus_loses_no_run_and_no_event(cluster, service):
    assert (await survive(cluster, service))["runs_needing_attention"] == 0


@pytest.mark.profile("embedded")
async def test_runs_can_be_read_while_either_runtime_is_frozen(cluster, tenant, backends):
    await tenant.deploy(backends.model())
    run = await tenant.client.run("app", "Help")

    for name in cluster.processes("runtime"):
        await cluster.pause(name)
        try:
            async with tenant.http.get(f"/v1/runs/{run.id}") as response:
                assert response.status == 200, name
        finally:
            await cluster.resume(name)
