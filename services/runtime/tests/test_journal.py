"""The contract of a journal and its store, on PostgreSQL and in memory."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from dataclasses import replace
from decimal import Decimal
from unittest.mock import AsyncMock

import pytest

from surerun.v1.runs_pb2 import RUN_STATUS_FAILED
from surerun_internal.v1.runtime_pb2 import Admission, Fork, Turn
from surerun_kernel import clock, virtual_time
from surerun_kernel.database import Database
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.errors import Fenced
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Head, Sealer
from surerun_kernel.events.log import EventLog
from surerun_kernel.migrations import migrate
from surerun_runtime import facts
from surerun_runtime.execution import Execution
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.folding import fold
from surerun_runtime.in_memory import MemoryStore
from surerun_runtime.main import MIGRATIONS
from surerun_runtime.ports import World
from surerun_runtime.state import RunKey, RunState
from surerun_runtime.store import SqlJournal, Store
from surerun_runtime.views import run_view

PARK, END = Fact(facts.WAITING, name="approval_wait"), Fact(facts.CANCELLED)
ANSWER = Fact(facts.MODEL_COMPLETED, b'{"content": "Hi"}', "stop", 1, 1, input_tokens=3, cost=Decimal("0.25"))


class Owner:
    def __init__(self, journal, state):
        self.journal, self.state = journal, state

    async def commit(self, *new):
        for fact in new:
            fold(self.state, fact)
            self.journal.stage(fact, self.state, clock.now())
        await self.journal.commit()


class Runs:
    """One tenant's, in either store."""

    def __init__(self, store):
        self.store, self.tenant = store, secrets.token_hex(4)

    def key(self, run):
        return RunKey(self.tenant, run)

    async def claim(self):
        """An owner for each run that is due."""
        owners = {run: Owner(journal, await self.store.replay(self.key(run))) async for run, journal in self._claim()}
        for owner in owners.values():
            await owner.commit(Fact(facts.CLAIMED))
        return owners

    async def started(self):
        await self.record("a", Admission())
        return (await self.claim())["a"]


class InMemory(Runs):
    async def record(self, run, admission):
        self.store.record(self.key(run), "app", "rel", admission)

    async def post(self, run, mail_id, mail):
        self.store.post(self.key(run), mail_id, mail)

    async def lose_owner(self, run):
        self.store.lose_owner(self.key(run))

    async def _claim(self):
        for key in self.store.rows:
            if journal := self.store.claim(key):
                yield key.run, journal


class InSql(Runs):
    async def record(self, run, admission):
        owner = Owner(SqlJournal(self.store, self.key(run), 0, Head()), RunState(self.tenant, run, "app", "rel"))
        await owner.commit(Fact(facts.QUEUED, admission.SerializeToString(), started_at=clock.now()))

    async def post(self, run, mail_id, mail):
        await self.store.post(self.key(run), mail_id, mail)

    async def lose_owner(self, run):
        await Store(self.store.database, self.store.log, "another").tenants_due()

    async def _claim(self):
        for row in await self.store.claim(100, {self.tenant: 100}):
            head = Head(row.revision, row.head)
            yield row.run, SqlJournal(self.store, self.key(row.run), row.epoch, head, row.mail_read)


@pytest.fixture
async def replica(module_postgres, tmp_path):
    async with AsyncExitStack() as stack:

        async def new():
            database = await stack.enter_async_context(Database(module_postgres.url("runtime"), "runtime"))
            async with database.dedicated() as connection:
                await migrate(connection, MIGRATIONS)
            log = EventLog(database, Sealer("key"), Blobs(str(tmp_path)), lambda topic: None)
            return Store(database, log, secrets.token_hex(4))

        yield new


@pytest.fixture(params=["memory", "sql"])
async def runs(request, replica):
    return InMemory(MemoryStore(clock.now)) if request.param == "memory" else InSql(await replica())


def turn(number, **more):
    return Admission(turn=Turn(thread="t", thread_key="t", number=number), identity={"subject": f"s{number}"}, **more)


async def test_replaying_gives_the_state_that_was_committed_and_nothing_that_was_only_staged(runs):
    owner = await runs.started()
    await owner.commit(ANSWER)
    owner.journal.stage(END, owner.state, clock.now())
    assert await runs.store.replay(runs.key("a")) == owner.state
    assert (owner.state.answer.text, owner.state.cost) == ("Hi", Decimal("0.25"))


async def test_a_run_has_one_owner_and_a_takeover_shuts_the_former_out(runs):
    former = await runs.started()
    assert not await runs.claim()
    await runs.lose_owner("a")
    owner = (await runs.claim())["a"]
    assert owner.journal.epoch == former.journal.epoch + 1
    with pytest.raises(Fenced):
        await former.commit(ANSWER)
    assert await runs.store.replay(runs.key("a")) == owner.state


async def test_a_waiting_run_is_let_go_and_is_due_at_its_time(runs):
    await (await runs.started()).commit(Fact(facts.WAITING, name="retry_wait", retry_at=clock.now() - clock.SECOND))
    owner = (await runs.claim())["a"]
    await owner.commit(Fact(facts.WAITING, name="retry_wait", retry_at=clock.now() + 600 * clock.SECOND))
    assert not await runs.claim()
    with pytest.raises(Fenced):
        await owner.commit(ANSWER)


async def test_mail_wakes_a_run_and_comes_once_and_in_order(runs):
    await (await runs.started()).commit(PARK)
    assert not await runs.claim()
    for name in "121":
        await runs.post("a", name, Mail("approval.approved", int(name)))
    owner = (await runs.claim())["a"]
    assert [mail.step for mail in await owner.journal.take_mail()] == [1, 2]
    assert await owner.journal.take_mail() == []
    await owner.commit(PARK)
    await runs.post("a", "2", Mail("approval.approved", 2))
    assert not await runs.claim()


async def test_mail_that_arrives_just_before_a_run_parks_is_not_slept_through(runs):
    owner = await runs.started()
    await runs.post("a", "late", Mail("cancel"))
    await owner.commit(PARK)
    assert await (await runs.claim())["a"].journal.take_mail() == [Mail("cancel")]


async def test_mail_that_was_taken_without_a_commit_goes_to_the_next_owner(runs):
    owner = await runs.started()
    await runs.post("a", "1", Mail("cancel"))
    assert await owner.journal.take_mail()
    await runs.lose_owner("a")
    assert await (await runs.claim())["a"].journal.take_mail() == [Mail("cancel")]


async def test_nothing_wakes_a_run_that_has_ended(runs):
    owner = await runs.started()
    await runs.post("a", "1", Mail("cancel"))
    await owner.commit(END)
    await runs.post("a", "2", Mail("cancel"))
    await runs.post("unheard of", "1", Mail("cancel"))
    await runs.lose_owner("a")
    assert not await runs.claim()


async def test_a_turn_is_told_once_all_before_it_have_ended_in_whatever_order_they_come_and_go(runs):
    for number in (3, 2):
        await runs.record(f"r{number}", turn(number))
    owners = await runs.claim()
    await owners["r3"].commit(PARK)
    await owners["r2"].commit(END)
    await runs.record("r1", turn(1))
    await runs.record("fork", turn(2, fork=Fork(run="r2", step=1)))
    owners = await runs.claim()
    assert owners.keys() == {"r1", "fork"}
    await owners["r1"].commit(END)
    third = (await runs.claim())["r3"].journal
    assert await third.take_mail() == [Mail("turn")]
    assert [state.id async for state in third.earlier_turns(turn(3).turn)] == ["r2", "r1"]


async def test_a_turn_that_comes_after_the_others_have_ended_is_told_at_once(runs):
    await runs.record("r1", turn(1))
    await (await runs.claim())["r1"].commit(END)
    await runs.record("r2", turn(2))
    assert await (await runs.claim())["r2"].journal.take_mail() == [Mail("turn")]


async def test_a_thread_goes_on_without_a_turn_that_has_been_erased(replica):
    runs = InSql(await replica())
    for number in (1, 2, 3):
        await runs.record(f"r{number}", turn(number))
    owners = await runs.claim()
    await owners["r2"].commit(ANSWER, END)
    await runs.store.log.erase(runs.tenant, subject="s2")
    assert [state.id async for state in owners["r3"].journal.earlier_turns(turn(3).turn)] == ["r1"]


@pytest.mark.parametrize("erased", ["its own log", "its source's log"])
async def test_an_erased_run_fails_once_with_its_usage_and_its_thread_goes_on(replica, erased):
    runs = InSql(await replica())
    await runs.record("r1", turn(1))
    await runs.record("r2", turn(2))
    owners = await runs.claim()
    await owners["r2"].commit(PARK)
    run, owner = "r1", owners["r1"]
    if erased == "its source's log":
        await owner.commit(END)
        await runs.record("fork", Admission(fork=Fork(run="r1", step=1)))
        owners = await runs.claim()
        await owners["r2"].commit(PARK)
        run, owner = "fork", owners["fork"]
    await owner.commit(ANSWER)
    await runs.store.log.erase(runs.tenant, subject="s1")
    await runs.lose_owner(run)
    world = World(AsyncMock(), AsyncMock(), clock.now)
    world.authority.manifest.return_value = Manifest(
        app={"name": "app", "model": "m"}, model={"name": "m", "model": "m"}, tools={}
    )

    journals = {name: journal async for name, journal in runs._claim()}
    execution = Execution(await runs.store.resume(runs.key(run)), journals[run], world, lambda: None)
    execution.claim()
    await execution.drive()

    snapshot = await runs.store.snapshot(runs.key(run))
    view = run_view(snapshot.last, snapshot.admitted_at)
    assert (view.status, view.error.code, view.usage.cost_usd) == (RUN_STATUS_FAILED, "erased", "0.25")
    assert world.gateways.fence.await_args.args[0].epoch == 2
    assert [name async for name, _ in runs._claim()] == (["r2"] if run == "r1" else [])


async def test_a_run_can_be_shown_however_many_tokens_its_provider_reports(replica):
    runs = InSql(await replica())
    await (await runs.started()).commit(*[replace(ANSWER, input_tokens=2**31 - 1, output_tokens=2**31 - 1)] * 3, END)
    snapshot = await runs.store.snapshot(runs.key("a"))
    usage = run_view(snapshot.last, snapshot.admitted_at).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (2**32 - 1, 2**32 - 1, "0.75")


async def test_replicas_that_end_and_park_the_turns_of_one_thread_together_do_not_deadlock(replica):
    one, other = InSql(await replica()), InSql(await replica())
    other.tenant = one.tenant
    for number in range(1, 41, 2):
        await one.record(f"r{number:02}", turn(number))
    mine = await one.claim()
    for number in range(2, 41, 2):
        await other.record(f"r{number:02}", turn(number))
    owners = mine | await other.claim()
    await asyncio.gather(*(owner.commit(END) for owner in owners.values()))
    await one.record("r41", turn(41))
    assert await (await one.claim())["r41"].journal.take_mail() == [Mail("turn")]


async def test_the_tenant_with_the_fewest_runs_under_way_is_claimed_first(replica):
    store = await replica()
    flooding, quiet = InSql(store), InSql(store)
    await asyncio.gather(*(flooding.record(f"r{number}", Admission()) for number in range(20)))
    quotas = {flooding.tenant: 100, quiet.tenant: 100}
    assert len(await store.claim(5, quotas)) == 5
    await asyncio.gather(*(quiet.record(f"r{number}", Admission()) for number in range(2)))
    assert [row.tenant for row in await store.claim(3, quotas)] == [quiet.tenant, quiet.tenant, flooding.tenant]


def test_virtual_time_passes_at_once_and_a_wait_for_nothing_is_an_error():
    async def a_year_later():
        await asyncio.gather(asyncio.sleep(365 * 86400), asyncio.sleep(0.1))
        return virtual_time.now() - virtual_time.BEGINNING

    assert virtual_time.run(a_year_later()) == 365 * 86400 * clock.SECOND
    with pytest.raises(virtual_time.Stuck):
        virtual_time.run(asyncio.Event().wait())
