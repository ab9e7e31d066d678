"""Schedules on a real stack. They tick once a year, and the tests bring a tick forward in the database."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from surerun import AsyncClient, Invalid
from surerun_harness.scripted import app, definitions
from surerun_harness.waiting import eventually

pytestmark = pytest.mark.profile("embedded")

CRON = f"0 0 1 {(datetime.now(UTC).month + 5) % 12 + 1} *"


def schedule(**fields):
    return {"kind": "Schedule", "name": "report", "app": "app", "cron": CRON, "input": "Report.", **fields}


@pytest.fixture
def tick(tenant, sql):
    async def tick(at):
        """The schedule, once it has dealt with a tick at this time."""
        sql("UPDATE control.schedules SET due_at = %s, look_at = now() WHERE tenant = %s", at, tenant.name)
        query = "SELECT 1 FROM control.schedules WHERE tenant = %s AND due_at > now()"
        await eventually(lambda: sql(query, tenant.name))
        return (await tenant.client.schedules())[0]

    return tick


def ago(minutes):
    return datetime.now(UTC).replace(microsecond=0) - timedelta(minutes=minutes)


async def test_a_tick_has_one_run_even_if_control_lost_its_place(cluster, tenant, client, backends, tick):
    model = backends.model("Done.")
    await client.apply(definitions(model, app(model), schedule(input={"n": 1}, thread="daily", overlap="allow")))
    first = await tick(at := ago(1))
    again = await tick(at)  # as after a crash between admitting the run and noting it

    assert (again.last_run, again.last_tick, again.error) == (first.last_run, at, "")
    run = await client.wait(first.last_run)
    assert (run.status, run.thread, [json.loads(r.input) for r in model.requests]) == ("succeeded", "daily", [{"n": 1}])
    assert [run.id async for run in client.runs()] == [run.id]
    listed = await asyncio.to_thread(cluster.command, "schedules", "list", SURERUN_KEY=tenant.key)
    assert run.id in listed.stdout


async def test_a_tick_is_skipped_while_the_previous_run_goes_on_or_when_it_is_too_late(client, backends, tick):
    model = backends.model("Done.")
    hold = model.hold()
    await client.apply(definitions(model, app(model), schedule()))
    assert (await tick(ago(61))).error.startswith("Missed")
    first = (await tick(ago(3))).last_run
    assert (await tick(ago(2))).error == f"Skipped: the run {first} had not ended."
    hold.release()
    await client.wait(first)
    latest = await tick(ago(1))
    assert (latest.error, [run.id async for run in client.runs()]) == ("", [latest.last_run, first])


async def test_runs_have_the_applying_keys_authority_until_it_is_revoked(cluster, tenant, client, backends, tick):
    await tenant.deploy(backends.model("Done."))
    key = await client.create_key("ana", scopes=["apply"])
    async with AsyncClient(cluster.connection.grpc, key.key) as ana:
        await ana.apply(definitions(schedule()))
    first = await client.wait((await tick(ago(3))).last_run)
    assert first.subject == "ana"

    await client.revoke_key(key.id)
    stopped = await tick(ago(2))
    assert (stopped.state, stopped.next_tick, stopped.last_run) == ("revoked", None, first.id)
    assert "Apply the schedule again" in stopped.error

    assert (await client.apply(definitions(schedule()))).changes[0].outcome == "updated"
    assert (await client.wait((await tick(ago(1))).last_run)).subject == "admin"


async def test_a_schedule_can_be_paused_resumed_and_deleted(tenant, client, http, backends):
    await tenant.deploy(backends.model("Done."))
    await client.apply(definitions(schedule(paused=True)))
    assert [(s.state, s.next_tick) for s in await client.schedules()] == [("paused", None)]
    await client.apply(definitions(schedule(timezone="Asia/Kolkata")))
    assert [(s.state, f"{s.next_tick:%H:%M}") for s in await client.schedules()] == [("active", "18:30")]
    assert (await http.delete("/v1/definitions/app/app")).status == 409
    assert (await http.delete("/v1/definitions/schedule/report")).status == 200
    assert await client.schedules() == []


async def test_the_input_must_fit_the_app_whichever_of_them_changes(client, backends):
    model = backends.model("Done.")
    typed = app(model) | {"input_schema": {"type": "object"}}
    with pytest.raises(Invalid, match=r"line \d+: the input of the schedule `report` does not fit"):
        await client.apply(definitions(model, typed, schedule()))
    await client.apply(definitions(model, app(model), schedule()))
    with pytest.raises(Invalid, match="the input of the schedule `report` does not fit"):
        await client.apply(definitions(typed))
