"""The contracts of the gateway's stores, which hold in PostgreSQL and in memory alike."""

import asyncio
import secrets
from decimal import Decimal
from types import SimpleNamespace

import pytest

from surerun.v1 import approvals_pb2 as status
from surerun.v1.effects_pb2 import Denial
from surerun_internal.v1 import gateways_pb2 as pb
from surerun_internal.v1.decisions_pb2 import ApprovalRecord, Conclusion, Intent
from surerun_kernel.database import Database
from surerun_kernel.definitions.policies import Cap, Policy
from surerun_kernel.errors import Fenced
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Head, Sealer
from surerun_kernel.events.log import EventLog
from surerun_kernel.gateway import base
from surerun_kernel.gateway.fences import Fences
from surerun_kernel.leases import Lease
from surerun_kernel.migrations import migrate
from surerun_tool_gateway.approval_store import SqlApprovals
from surerun_tool_gateway.backends import failed
from surerun_tool_gateway.denials import Unauthorized
from surerun_tool_gateway.main import MIGRATIONS
from surerun_tool_gateway.memory import Memory
from surerun_tool_gateway.operations import Operation, Window
from surerun_tool_gateway.pipeline import Stores
from surerun_tool_gateway.policy import Charge
from surerun_tool_gateway.store import SqlDenials, SqlJournal, entity_of

COMMITTED = pb.InvokeResponse(result="R-1", commit_status=pb.COMMIT_STATUS_COMMITTED)
UNKNOWN = failed(pb.COMMIT_STATUS_UNKNOWN, "tool_timeout", "No answer.")
REJECTED = failed(pb.COMMIT_STATUS_NOT_COMMITTED, "tool_busy", "Later.")


class Kit(SimpleNamespace):
    """Two replicas' stores, `one` and `two`, and what happens around them, in a tenant of the test's own."""

    def request(self, step=2, run="run_1", **fields):
        return pb.InvokeRequest(
            origin=pb.Origin(tenant=self.tenant, run=run, epoch=1, subject="ana"), step=step, **fields
        )

    def operation(self, step=2, run="run_1"):
        return Operation(self.tenant, run, step)

    def window(self, after=("", 0), limit=100, run=""):
        return Window(Operation(self.tenant, *after), limit, run)

    def intend(self, step=2, charges=(), after=None, on=None, attempt=1):
        intent = Intent(request=self.request(step, attempt=attempt, arguments='{"n": 1}'), redact=["a"])
        return (on or self.one).journal.intend("refund", intent, charges, after)

    def record(self, step=2, run="run_1", expires_at=100):
        record = ApprovalRecord(request=self.request(step, run), digest=b"digest")
        record.approval.status = status.APPROVAL_STATUS_PENDING
        record.approval.expires_at.FromMicroseconds(expires_at)
        return record

    def fence(self):
        return self.fences.raise_fence(pb.RaiseFenceRequest(tenant=self.tenant, run="run_1", epoch=2))


@pytest.fixture
async def sql(module_postgres, tmp_path):
    async with Database(module_postgres.url("tool-gateway"), "tool-gateway") as database:
        async with database.dedicated() as connection:
            await migrate(connection, base.MIGRATIONS | MIGRATIONS)
        tenant, fences, leases, replicas = secrets.token_hex(6), Fences(database), [], []
        for _ in range(2):
            leases.append(Lease(database, ""))
            await leases[-1].renew()
            log = EventLog(database, Sealer("key"), Blobs(str(tmp_path)), lambda _: None)
            journal = SqlJournal(database, log, leases[-1].holder)
            replicas.append(Stores(journal, SqlApprovals(database, log), SqlDenials(database, log), fences.check))
        await database.fetch("UPDATE leases SET expires_at = 'infinity'")

        def recorded(step, commit_status):
            payload = {"step": step, "commit_status": commit_status}
            envelope = {"operation": "tool.completed", "tenant_id": tenant, "entity_key": "run_1", "payload": payload}
            return journal.on_run_events([envelope])

        one, two = replicas
        yield Kit(
            tenant=tenant, one=one, two=two, fences=fences, lose_one=leases[0].release, recorded=recorded, log=log
        )


@pytest.fixture
def memory():
    memory = Memory()

    async def lose_one():
        memory.lost.add("one")

    async def recorded(step, commit_status):
        if commit_status == "unknown":
            memory.on_recorded_as_unknown(Operation("acme", "run_1", step))

    one, two = memory.stores("one"), memory.stores("two")
    return Kit(tenant="acme", one=one, two=two, fences=memory, lose_one=lose_one, recorded=recorded)


@pytest.fixture(params=["memory", "sql"])
def kit(request):
    return request.getfixturevalue(request.param)


def charge(amount, limit="0.3", name="sum"):
    return Charge(Policy(name="p"), Cap(name=name, limit=limit), Decimal(amount))


async def test_of_replicas_that_race_for_an_intent_one_may_dispatch(kit):
    assert await kit.one.journal.find(kit.operation()) is None

    (won,) = filter(None, await asyncio.gather(kit.intend(on=kit.one), kit.intend(on=kit.two)))

    assert await kit.two.journal.find(kit.operation()) == won
    assert (won.state, won.arguments, won.outcome) == ("dispatched", {"n": 1}, None)


async def test_an_entry_is_followed_only_once(kit):
    intent = await kit.intend()
    concluded = await kit.one.journal.conclude(intent, COMMITTED)

    assert await kit.two.journal.conclude(intent, UNKNOWN) is None
    assert await kit.two.journal.resolve(intent, Conclusion(outcome=REJECTED)) is None
    assert await kit.intend(after=intent, on=kit.two) is None
    assert await kit.two.journal.find(kit.operation()) == concluded


async def test_a_former_owner_begins_nothing_but_its_outcome_and_a_decision_count(kit):
    intent = await kit.intend()
    asked = await kit.one.approvals.save(kit.operation(), kit.record(), Head())
    await kit.fence()

    for fenced in (
        kit.intend(3),
        kit.one.journal.charge(kit.request(3), [charge("0.1")]),
        kit.one.approvals.save(kit.operation(3), kit.record(3), Head()),
        kit.one.check_fence(kit.request().origin),
    ):
        with pytest.raises(Fenced):
            await fenced
    asked.record.approval.status = status.APPROVAL_STATUS_WITHDRAWN
    assert await kit.one.journal.conclude(intent, COMMITTED)
    assert await kit.one.approvals.save(kit.operation(), *asked)


async def test_a_kept_outcome_outlasts_its_recording_by_the_run(kit):
    await kit.one.journal.conclude(await kit.intend(), COMMITTED, keep=True)
    await kit.recorded(2, "committed")
    assert (await kit.two.journal.find(kit.operation())).outcome == COMMITTED


async def test_doubtful_writes_are_those_unknown_or_left_in_flight(kit):
    journal = kit.one.journal
    entries = {step: await kit.intend(step) for step in range(2, 7)}
    await journal.conclude(entries[2], COMMITTED)
    await journal.conclude(entries[3], UNKNOWN, keep=True)
    await journal.resolve(await journal.conclude(entries[4], UNKNOWN, keep=True), Conclusion(outcome=COMMITTED))
    for step in (2, 5):
        await kit.recorded(step, "unknown")

    assert [operation.step for operation in await journal.doubtful(kit.window())] == [3, 5]
    assert not (await journal.find(kit.operation(5))).abandoned
    await kit.lose_one()
    assert [(await journal.find(kit.operation(step))).abandoned for step in (3, 5)] == [False, True]


async def test_parallel_intents_on_two_replicas_fill_a_cap_exactly(kit):
    calls = [kit.intend(step, [charge("0.1")], on=(kit.one, kit.two)[step % 2]) for step in range(2, 22)]

    outcomes = await asyncio.gather(*calls, return_exceptions=True)

    refused = [step for step, outcome in enumerate(outcomes, 2) if isinstance(outcome, Unauthorized)]
    assert len(refused) == 17
    assert await kit.one.journal.find(kit.operation(refused[0])) is None


async def test_a_call_is_charged_once_and_only_while_it_may_have_happened(kit):
    journal, whole = kit.one.journal, [charge("0.3")]
    unknown = await journal.conclude(await kit.intend(2, whole), UNKNOWN)
    retried = await kit.intend(2, whole, after=unknown, attempt=2)
    with pytest.raises(Unauthorized):
        await journal.charge(kit.request(3), [charge("1e-30")])

    await journal.conclude(retried, REJECTED)

    assert await kit.intend(2, whole, on=kit.two) is None
    for _ in range(2):
        await journal.charge(kit.request(3), whole)
    await journal.charge(kit.request(3, run="run_2"), whole)


async def test_a_call_that_passes_one_cap_is_charged_to_none(kit):
    with pytest.raises(Unauthorized) as refusal:
        await kit.intend(2, [charge("0.3"), charge("2", limit="1", name="calls")])
    assert refusal.value.failure.code == "authorization_denied:calls"
    assert await kit.intend(3, [charge("0.3")])


async def test_a_runs_charges_are_dropped_when_it_ends_and_no_other_runs(sql):
    journal = sql.one.journal
    for run in ("run_1", "run_2"):
        await journal.charge(sql.request(2, run), [charge("0.3"), charge("1", limit="1", name="calls")])

    await journal.on_runs_ended([(sql.tenant, "run_1"), ("other", "run_2")])

    await journal.charge(sql.request(3), [charge("0.3"), charge("1", limit="1", name="calls")])
    with pytest.raises(Unauthorized):
        await journal.charge(sql.request(3, "run_2"), [charge("0.1")])


async def test_an_approval_changes_only_from_its_head(kit):
    operation = kit.operation()
    saves = [stores.approvals.save(operation, kit.record(), Head()) for stores in (kit.one, kit.two)]
    (asked,) = filter(None, await asyncio.gather(*saves))
    approved, denied = kit.record(), kit.record()
    approved.approval.status, denied.approval.status = status.APPROVAL_STATUS_APPROVED, status.APPROVAL_STATUS_DENIED

    saves = [
        kit.one.approvals.save(operation, approved, asked.head),
        kit.two.approvals.save(operation, denied, asked.head),
    ]

    (decided,) = filter(None, await asyncio.gather(*saves))
    assert await kit.one.approvals.find(operation) == decided
    assert await kit.one.approvals.find(operation._replace(tenant="other")) is None


async def test_approvals_are_selected_by_run_status_and_time_in_order(kit):
    store = kit.one.approvals
    for run, step, expires_at in [("run_2", 2, 100), ("run_1", 10, 100), ("run_1", 9, 50), ("run_1", 8, 100)]:
        last = await store.save(kit.operation(step, run), kit.record(step, run, expires_at), Head())
    last.record.approval.status = status.APPROVAL_STATUS_DENIED
    await store.save(kit.operation(8), *last)

    async def steps(wanted=status.APPROVAL_STATUS_UNSPECIFIED, **window):
        return [operation.step for operation in await store.select(kit.window(**window), wanted, 50)]

    assert await steps() == [8, 9, 10, 2]
    assert await steps(after=("run_1", 8), limit=2) == [9, 10]
    assert await steps(run="run_2") == [2]
    assert await steps(status.APPROVAL_STATUS_PENDING) == [10, 2]
    assert await steps(status.APPROVAL_STATUS_EXPIRED) == [9]
    assert await steps(status.APPROVAL_STATUS_DENIED) == [8]
    assert sorted(await store.pending_in([(kit.tenant, "run_1")])) == [kit.operation(9), kit.operation(10)]


async def test_the_last_denial_of_each_call_is_found(kit):
    for stores, step, code in [(kit.one, 2, "first"), (kit.two, 2, "second"), (kit.one, 3, "other")]:
        await stores.denials.add(kit.request(step), Denial(run="run_1", step=step, code=code))

    found = await kit.one.denials.select(kit.window())

    assert [(await kit.one.denials.last(operation)).code for operation in found] == ["second", "other"]


async def test_erasing_a_subject_leaves_nothing_to_read_or_to_use_and_the_chains_whole(sql):
    operation, stores = sql.operation(), sql.one
    await stores.journal.conclude(await sql.intend(), UNKNOWN, keep=True)
    await stores.approvals.save(operation, sql.record(), Head())
    await stores.denials.add(sql.request(), Denial(run="run_1", step=2, code="c", arguments="secret"))

    await sql.log.erase(sql.tenant, subject="ana")

    entry = await stores.journal.find(operation)
    assert (entry.state, entry.arguments, entry.outcome) == ("unknown", {}, None)
    assert (await stores.approvals.find(operation)).record.digest == b""
    assert await stores.denials.last(operation) == Denial(run="run_1", step=2, code="c")
    chains = [await sql.log.read(entity_of(operation, suffix)) for suffix in ("", "/approval", "/denial")]
    assert [sql.log.sealer.verify(chain).revision for chain in chains] == [2, 1, 1]
