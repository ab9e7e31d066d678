import asyncio

import pytest

from surerun_harness.scripted import call

pytestmark = pytest.mark.profile("embedded")


async def test_on_sigterm_calls_in_flight_finish_and_their_runs_are_handed_over(cluster, tenant, client, backends):
    look, pay = backends.tool("look", effect="read"), backends.tool("pay")
    await tenant.deploy(model := backends.model([call("look"), call("pay")], "Done."), look, pay)
    holds = look.hold(), pay.hold()
    runs = [await client.submit("app", f"m{number}") for number in range(6)]
    for hold in holds:
        await hold.reached(6)

    await cluster.terminate(*cluster.processes("runtime"))
    for hold in holds:
        hold.release()

    for events in await asyncio.gather(*(tenant.events(run.id) for run in runs)):
        assert [event.reason for event in events if event.type == "run.claimed"] == ["started", "resumed"]
        assert events[-1].content == "Done."
    assert (len(look.requests), len(pay.requests), len(model.requests)) == (6, 6, 12)
    await cluster.serving()
