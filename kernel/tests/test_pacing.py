"""The pacer, against a simulated machine on which every call in flight slows every commit."""

import asyncio
from collections import Counter

from surerun_kernel import virtual_time
from surerun_kernel.pacing import Pacer

UNLOADED = 0.001


def simulate(lanes, *, call_seconds=0.1, seconds):
    return virtual_time.run(_simulate(lanes, call_seconds, seconds))


async def _simulate(lanes, call_seconds, seconds):
    """Each tenant's calls a second over the last third, and the mean commit time then."""
    pacer, in_flight, done, commits = Pacer(clock=asyncio.get_running_loop().time), 0, Counter(), []
    pacer.observe(UNLOADED)

    async def call():
        nonlocal in_flight
        in_flight += 1
        commits.append(UNLOADED * max(1, in_flight / 2))
        pacer.observe(commits[-1])
        try:
            await asyncio.sleep(call_seconds)
        finally:
            in_flight -= 1

    async def lane(tenant):
        while True:
            await pacer.paced(tenant, call)
            done[tenant] += 1

    tasks = [asyncio.create_task(lane(tenant)) for tenant, count in lanes.items() for _ in range(count)]
    await asyncio.sleep(2 * seconds / 3)
    done.clear()
    commits.clear()
    await asyncio.sleep(seconds / 3)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return {tenant: done[tenant] * 3 / seconds for tenant in lanes}, sum(commits) / len(commits)


def test_a_flood_is_held_back_until_it_no_longer_delays_a_quiet_tenant():
    rates, commit = simulate({"flood": 100, "quiet": 1}, seconds=6)

    assert commit < 15 * UNLOADED
    assert rates["flood"] >= 20


def test_a_tenant_that_is_alone_is_never_held_back():
    rates, commit = simulate({"flood": 100}, seconds=6)

    assert rates["flood"] > 900
    assert commit > 45 * UNLOADED


def test_equals_are_never_held_back():
    rates, _ = simulate({"one": 60, "other": 40}, seconds=6)

    assert rates["one"] > 540
    assert rates["other"] > 360


def test_a_delay_that_is_small_beside_the_quiet_tenants_calls_holds_nobody_back():
    rates, _ = simulate({"flood": 100, "quiet": 1}, call_seconds=1, seconds=30)

    assert rates["flood"] >= 90
