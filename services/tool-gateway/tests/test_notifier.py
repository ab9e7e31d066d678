"""The notifier on a real table, with events and endpoints that the tests play."""

import asyncio
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from surerun_harness.waiting import eventually
from surerun_internal.v1.notifications_pb2 import ListDeliveriesRequest
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.definitions.loading import load
from surerun_kernel.definitions.notify import Notify
from surerun_kernel.errors import Invalid
from surerun_kernel.gateway import base
from surerun_kernel.migrations import migrate
from surerun_tool_gateway.main import MIGRATIONS
from surerun_tool_gateway.notifications import messages
from surerun_tool_gateway.notifications.deliveries import Deliveries
from surerun_tool_gateway.notifications.notifier import BACKOFF_SECONDS, MOST_PER_APP, Notifier
from surerun_tool_gateway.notifications.sender import Attempt

DAY = 86400 * clock.SECOND


def event(run, status="succeeded", *, app="app", step=0, age=0):
    operation = "run.waiting" if "_" in status else f"run.{status}"
    payload = {"app": app, "release": "rel", "status": status, "step": step, "attempt": 0, "code": ""}
    about = {"tenant_id": "t", "entity_key": run, "operation": operation, "occurred_at": clock.now() - age}
    return about | {"payload": payload | {"total_cost_usd": "0"}}


class Authority:
    async def tenant(self, _):
        def since(age):
            return SimpleNamespace(notifying_since=dict.fromkeys(("succeeded", "approval_wait"), clock.now() - age))

        return SimpleNamespace(apps={"app": since(DAY), "dead": since(DAY), "old": since(100 * DAY)})


@pytest.fixture
async def database(module_postgres):
    async with Database(module_postgres.url("tool-gateway"), "tool-gateway") as database:
        async with database.dedicated() as connection:
            await migrate(connection, base.MIGRATIONS | MIGRATIONS)
        await database.fetch("TRUNCATE deliveries")
        yield database


@asynccontextmanager
async def replica(database, send):
    notifier = Notifier(Authority(), Deliveries(database), send)
    working = asyncio.create_task(notifier.work())
    try:
        yield notifier
    finally:
        working.cancel()


async def listed(database, state=""):
    request = ListDeliveriesRequest(tenant="t", state=state, limit=1000)
    return (await Deliveries(database).list_deliveries(request)).page.notifications


async def test_each_wait_and_ending_is_sent_once_however_often_and_wherever_it_arrives(database):
    sent = []

    async def send(delivery):
        sent.append((delivery.run, delivery.facts["status"], delivery.facts["step"]))
        return Attempt()

    told = [event("r", "approval_wait", step=2), event("r", "approval_wait", step=3), event("r")]
    parked_again = event("r", "approval_wait", step=2)
    untold = [
        event("retrying", "retry_wait"),
        event("not asked for", "failed"),
        event("before notify", age=2 * DAY),
        event("long ago", app="old", age=8 * DAY),
        event("no notify", app="other"),
    ]
    async with replica(database, send) as one, replica(database, send) as other:
        await asyncio.gather(*(each.on_run_events([*told, parked_again, *untold]) for each in (one, other, one)))

        async def settled():
            return not await listed(database, "pending")

        await eventually(settled)
    assert sorted(sent) == [("r", "approval_wait", 2), ("r", "approval_wait", 3), ("r", "succeeded", 0)]


async def test_a_silent_endpoint_starves_nobody_and_its_attempts_outlive_their_replica(database):
    hung, sent, released = [], [], asyncio.Event()

    async def hang_on_dead(delivery):
        if delivery.app == "dead":
            hung.append(delivery.id)
            await released.wait()
        return Attempt("Too late.") if delivery.app == "dead" else Attempt()

    async def send(delivery):
        sent.append(delivery.id)
        return Attempt()

    async with replica(database, hang_on_dead) as lost:
        await lost.on_run_events([event(f"r{n}", app="dead") for n in range(20)])
        await lost.on_run_events([event("alive")])
        assert [n.run for n in await eventually(lambda: listed(database, "delivered"))] == ["alive"]
        await eventually(lambda: len(hung) >= MOST_PER_APP)
    assert len(hung) == MOST_PER_APP

    await database.fetch("UPDATE deliveries SET due_at = now() WHERE due_at IS NOT NULL")  # the claims run out
    async with replica(database, send) as heir:
        await eventually(lambda: len(sent) == 20)
        await heir.drain()
    released.set()
    await lost.drain()
    assert set(hung) < set(sent)
    assert len(await listed(database, "delivered")) == 21


async def test_retries_respect_retry_after_and_end(database):
    async def send(_):
        return Attempt("Busy.", retry_after=900)

    async with replica(database, send) as notifier:
        await notifier.on_run_events([event("r")])
        query = "SELECT 1 FROM deliveries WHERE error = 'Busy.' AND due_at > now() + interval '800 seconds'"
        await eventually(lambda: database.fetch(query))
    await database.fetch("UPDATE deliveries SET due_at = now(), attempts = %s", (len(BACKOFF_SECONDS),))
    async with replica(database, send):
        (failed,) = await eventually(lambda: listed(database, "failed"))
    assert (failed.attempts, failed.error, failed.HasField("next_attempt_at")) == (12, "Busy.", False)


@pytest.mark.parametrize(
    ("escape", "shown"),
    [("slack", '&lt;!channel&gt; &amp;", "x": $run'), ("none", '<!channel> &", "x": $run')],
)
def test_a_value_stays_text(escape, shown):
    notify = Notify(url_env="URL", escape=escape, body={"blocks": [{"text": "<!here> $$1 $output"}], "n": 1})
    body = messages.render(notify, messages.message_of(event("r")).facts, '<!channel> &", "x": $run')
    assert json.loads(body) == {"blocks": [{"text": f"<!here> $1 {shown}"}], "n": 1}


@pytest.mark.parametrize(
    ("notify", "cause"),
    [
        ("{}", "give either `url`"),
        ("{url: 'https://hooks.example/'}", "`secret_env` is missing"),
        ("{url_env: 'https://hooks.example/T0'}", "name of an environment variable"),
        ("{url_env: URL, text: $outptu}", "Did you mean `output`"),
        ("{url_env: URL, body: {a: [$ 5]}}", r"a dollar sign as \$\$"),
        ("{url_env: URL, on: [suceeded]}", "Did you mean `succeeded`"),
    ],
)
def test_a_notify_that_could_not_work_is_refused(notify, cause):
    with pytest.raises(Invalid, match=cause):
        load(f"kind: App\nname: a\nmodel: m\nnotify: {notify}")
