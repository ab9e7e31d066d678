"""One contract for the ledger in memory and in PostgreSQL, and then what only the second has to do."""

import asyncio
import secrets
from collections import Counter
from decimal import Decimal

import pytest

from surerun_internal.v1.gateways_pb2 import RaiseFenceRequest
from surerun_internal.v1.ledger_pb2 import SumUsageRequest
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.errors import Fenced, Unavailable
from surerun_kernel.events.blobs import Blobs
from surerun_kernel.events.chain import Entity, Sealer
from surerun_kernel.events.log import EventLog
from surerun_kernel.gateway.base import MIGRATIONS as GATEWAY_MIGRATIONS
from surerun_kernel.gateway.fences import Fences
from surerun_kernel.leases import Lease
from surerun_kernel.migrations import migrate
from surerun_kernel.topics import USAGE
from surerun_model_gateway.books import Books
from surerun_model_gateway.ledger import Busy, CallKey, Charge, Earlier, OverBudget, Reservation, Unknown
from surerun_model_gateway.main import MIGRATIONS
from surerun_model_gateway.memory_ledger import MemoryLedger
from surerun_model_gateway.providers.abstract import Tokens
from surerun_model_gateway.store import SqlLedger

TOTAL = "tenant/total"
TIMEOUT = Unknown("provider_timeout")
in_sql = pytest.mark.parametrize("book", ["sql"], indirect=True)


@pytest.fixture
async def database(module_postgres):
    async with Database(module_postgres.url("model-gateway"), "model-gateway") as database:
        async with database.dedicated() as connection:
            await migrate(connection, GATEWAY_MIGRATIONS | MIGRATIONS)
        yield database


@pytest.fixture
def new_log(database, tmp_path):
    return lambda: EventLog(database, Sealer("hash key"), Blobs(str(tmp_path)), lambda topic: None)


@pytest.fixture
def replica(database, new_log):
    async def start():
        lease = Lease(database, "")
        await lease.renew()
        await database.fetch("UPDATE leases SET expires_at = 'tomorrow' WHERE holder = %s", (lease.holder,))
        return SqlLedger(database, new_log(), lease.holder), lease

    return start


@pytest.fixture(params=["memory", "sql"])
async def book(request, replica):
    return MemoryLedger(clock.now) if request.param == "memory" else (await replica())[0]


@pytest.fixture
def tenant():
    return secrets.token_hex(6)


@pytest.fixture
def call(tenant):
    def new(amount, *, app="app", run=None, day="2027-01-31", model="fast", **fields):
        key = CallKey(tenant, run or f"run_{secrets.token_hex(6)}", fields.pop("step", 1), 1)
        return Reservation(key, day, app, "key_1", model, "1/4/1/1.25/2", Decimal(amount), **fields)

    return new


@pytest.fixture
def balance(book, tenant):
    async def of(account=TOTAL):
        return (await book.balances(tenant, [account]))[0]

    return of


async def held(book, reservation):
    assert await book.reserve(reservation, 1, {}) is None
    return reservation


async def verdicts(reservations):
    found = await asyncio.gather(*reservations, return_exceptions=True)
    return Counter(verdict and type(verdict) for verdict in found)


@pytest.mark.parametrize("app", ["app", ""])
async def test_concurrent_reservations_cannot_all_pass_the_budget_check(book, call, balance, app):
    calls = [call("0.1", app=app, model=f"model{n % 3}") for n in range(50)]

    assert await verdicts(book.reserve(each, 1, {TOTAL: Decimal(1)}) for each in calls) == {None: 10, Busy: 40}
    assert await balance() == (0, 0, 1)


async def test_a_call_that_cannot_fit_is_told_the_tightest_account_and_what_is_left(book, call):
    await book.settle(await held(book, call(5)), Charge(Decimal("0.3")))
    await book.settle(await held(book, call("0.2")), TIMEOUT)

    with pytest.raises(OverBudget) as over:
        await book.reserve(call(2), 1, {TOTAL: Decimal(2), "app:app/2027-01": Decimal(1)})

    assert (over.value.account, over.value.left) == ("app:app/2027-01", Decimal("0.5"))


async def test_a_charge_counts_for_its_tenant_app_key_and_run_in_each_period(book, call, balance):
    await book.settle(await held(book, call(5, run="run_1", counts_for_run=True)), Charge(Decimal("1e-15")))

    periods = ("2027-01-31", "2027-01", "total")
    for account in ["run:run_1", *(f"{s}/{p}" for s in ("tenant", "app:app", "key:key_1") for p in periods)]:
        assert await balance(account) == (Decimal("1e-15"), 0, 0)
    assert await book.reserve(call(1, day="2027-02-01"), 1, {"tenant/2027-02": Decimal(1)}) is None


async def test_a_runs_limit_is_its_own(book, call):
    calls = [call(1, run=run, step=step, counts_for_run=True) for run in ("a", "b") for step in (1, 2)]

    found = await verdicts(book.reserve(each, 1, {each.run_account: Decimal(1)}) for each in calls)

    assert found == {None: 2, Busy: 2}


@pytest.mark.parametrize("app", ["app", ""])
async def test_a_reservation_is_settled_exactly_once(book, call, balance, app):
    reservation = await held(book, call(5, app=app))

    await asyncio.gather(*(book.settle(reservation, Charge(Decimal(2))) for _ in range(3)))
    await book.settle(reservation, TIMEOUT)
    await book.settle(call(5, app=app), Charge(Decimal(2)))

    assert await balance() == (2, 0, 0)


async def test_a_repeat_waits_for_the_call_and_then_gets_its_response_even_with_a_nul(book, call, balance):
    reservation = await held(book, call(5))
    with pytest.raises(Unavailable):
        await book.reserve(reservation, 1, {})

    await book.settle(reservation, Charge(Decimal(2)), b"a\0\xff")

    assert await book.reserve(reservation, 2, {TOTAL: Decimal(0)}) == Earlier(b"a\0\xff")
    assert await balance() == (2, 0, 0)


async def test_a_former_owner_reserves_nothing(book, call, tenant, database):
    fences = book if isinstance(book, MemoryLedger) else Fences(database)
    await fences.raise_fence(RaiseFenceRequest(tenant=tenant, run="run_1", epoch=2))

    with pytest.raises(Fenced):
        await book.reserve(call(1, run="run_1"), 1, {})
    assert await book.reserve(call(1, run="run_1"), 2, {}) is None


async def test_an_unknown_cost_is_listed_as_pending_until_the_real_one_arrives(book, call, balance, tenant):
    first, second = [await held(book, call(5, run=run)) for run in ("run_a", "run_b")]
    await asyncio.gather(book.settle(second, TIMEOUT), book.settle(first, TIMEOUT))

    assert await balance() == (0, 10, 0)
    assert [each[:2] for each in await book.pending(tenant, None, 1)] == [(first, "provider_timeout")]
    assert [each.reservation for each in await book.pending(tenant, first.call, 9)] == [second]
    assert await book.reserve(first, 2, {}) == Earlier(None, first)

    await book.settle(first, Charge(Decimal(1)))
    assert await balance() == (1, 5, 0)


@pytest.mark.parametrize(("cost", "booked"), [(None, 5), (Decimal(0), 0), (Decimal(2), 2)])
async def test_only_a_pending_charge_is_reconciled_and_only_once(book, call, balance, tenant, cost, booked):
    reservation = await held(book, call(5))
    assert await book.reconcile(reservation.call, cost, "key_2") is None
    await book.settle(reservation, TIMEOUT)

    found = await asyncio.gather(*(book.reconcile(reservation.call, cost, "key_2") for _ in range(2)))
    await book.settle(reservation, Charge(Decimal(1)))

    assert set(found) == {booked, None}
    assert await balance() == (booked, 0, 0)
    assert await book.pending(tenant, None, 9) == []
    assert await book.reserve(reservation, 2, {}) == Earlier()


@in_sql
async def test_two_replicas_share_one_budget(book, replica, call):
    books = [book, (await replica())[0]]

    found = await verdicts(books[n % 2].reserve(call(1, app=""), 0, {TOTAL: Decimal(7)}) for n in range(40))

    assert found == {None: 7, Busy: 33}


@in_sql
async def test_a_lost_replicas_reservations_become_pending_and_are_never_released(
    book, replica, call, balance, tenant, database, new_log
):
    other, lease = await replica()
    lost = await held(other, call(5, app=""))
    await held(book, call(1))
    await lease.release()

    await book.sweep()
    await book.tidy()
    assert await balance() == (0, 5, 1)

    await database.fetch("UPDATE calls SET created_at = now() - interval '46 days' WHERE run = %s", (lost.call.run,))
    await book.tidy()
    assert await balance() == (5, 0, 1)
    events = await new_log().read(Entity(USAGE, tenant, lost.call.id))
    assert [(e.envelope["operation"], e.envelope["payload"]["cause"]) for e in events] == [
        ("usage.pending", "gateway_lost"),
        ("usage.reconciled", "expired"),
    ]
    assert Sealer("hash key").verify(events).revision == 2


@in_sql
@pytest.mark.parametrize(
    ("operation", "code", "pending", "after"),
    [
        ("model.completed", "stop", "0", (2, 0, 0)),
        ("model.failed", "provider_error", "0", (2, 0, 0)),
        ("model.failed", "provider_timeout", "5", (0, 5, 0)),
        ("model.failed", "key_revoked", "0", (0, 5, 0)),
    ],
)
async def test_a_runs_log_settles_a_charge_whose_cost_it_knows(book, call, balance, operation, code, pending, after):
    reservation = await held(book, call(5))
    await book.settle(reservation, Unknown("gateway_lost"))
    payload = {"step": 1, "attempt": 1, "code": code, "input_tokens": 1, "output_tokens": 1}
    about = {"tenant_id": reservation.call.tenant, "entity_key": reservation.call.run, "operation": operation}

    await book.on_run_events([about | {"payload": payload | {"cost_usd": "2", "pending_usd": pending}}])

    assert await balance() == after


@in_sql
async def test_public_requests_leave_only_their_totals_behind(book, call, tenant, database):
    calls = [await held(book, call(5, app="", day=day)) for day in ("2027-01-30", "2027-01-31", "2027-01-31")]
    await asyncio.gather(*(book.settle(each, Charge(Decimal("0.1"), Tokens(10, 5, 4, 2, 1))) for each in calls))

    request = SumUsageRequest(tenant=tenant, by=["price_version"], since="2027-01-31")
    [line] = (await Books(book, database).sum_usage(request)).lines

    assert (line.price_version, line.calls, line.spent_usd, line.pending_usd) == ("1/4/1/1.25/2", 2, "0.2", "0")
    assert (line.input_tokens, line.output_tokens, line.cached_tokens, line.cache_write_tokens) == (20, 10, 8, 6)
    assert await database.fetch("SELECT 1 FROM calls WHERE tenant = %s", (tenant,)) == []
