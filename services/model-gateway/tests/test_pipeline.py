"""The pipeline's rules, on the ledger in memory and a clock that the test moves."""

import asyncio
from collections import Counter
from decimal import Decimal
from random import Random

import pytest

from surerun_internal.v1.authority_pb2 import GetKeysResponse, KeyHolder
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Binding, TenantView, binding_name
from surerun_kernel.definitions.models import Budget, Model, Price, RateLimit
from surerun_kernel.errors import Unavailable
from surerun_kernel.identity import Caller, key_digest
from surerun_model_gateway import dispatch, keyring
from surerun_model_gateway.calls import Call, Demand, Refused
from surerun_model_gateway.dispatch import BUSY_SECONDS, Dispatcher
from surerun_model_gateway.keyring import Keyring
from surerun_model_gateway.memory_ledger import MemoryLedger
from surerun_model_gateway.pipeline import Pipeline
from surerun_model_gateway.pricing import IMAGE_TOKENS
from surerun_model_gateway.providers.abstract import ProviderError, Tokens
from surerun_model_gateway.rates import Rates
from surerun_model_gateway.routing import FAILURES_TO_OPEN, OPEN_SECONDS, Router

ANA, BO = Caller("acme", "key_ana", "ana"), Caller("acme", "key_bo", "bo")
USED = Tokens(10, 5)
DOWN = ProviderError("provider_error", "down", retryable=True)
SILENT = ProviderError("provider_timeout", "silent", retryable=True, maybe_billed=True)


def price(input=1, output=1, **others):
    """Dollars a token, which keeps the sums readable."""
    return Price(**{f"{k}_per_million": v * 10**6 for k, v in {"input": input, "output": output, **others}.items()})


def model(name="a", **fields):
    return Model(name=name, model="id", base_url="http://provider.invalid/v1", **{"price": price()} | fields)


def budget(limit, **fields):
    return Budget(name="cap", limit_usd=limit, **fields)


class Gateway:
    def __init__(self):
        self.now, self.replicas, self.view = 1_800_000_000 * SECOND, 1, TenantView()
        self.ledger = MemoryLedger(clock := lambda: self.now)
        rates = Rates(clock, lambda: self.replicas)
        self.dispatcher = Dispatcher(self.ledger, None, Router(clock, Random(1)), rates, clock)
        self.pipeline = Pipeline(self, None, self.dispatcher, clock)

    def apply(self, *definitions):
        view = {"model_bindings": {d.name: binding_name(d) for d in definitions if d.kind == "Model"}}
        for definition in definitions:
            view.setdefault(definition.kind, {})[binding_name(definition)] = Binding[type(definition)](
                definition=definition
            )
        self.view = TenantView(**view)

    async def tenant(self, tenant):
        return self.view

    newest = tenant

    async def serve(self, request=None, caller=ANA, timeout=None):
        return await self.pipeline.serve(caller, "a", request or Request(), timeout)

    async def answerer(self, **script):
        return (await self.serve(Request(**script))).target.spec.name

    async def refusal(self, request=None, **options):
        with pytest.raises(Refused) as refused:
            await self.serve(request, **options)
        return refused.value

    async def balance(self):
        await self.dispatcher.drain()
        return (await self.ledger.balances("acme", ["tenant/total"]))[0]


class Request(Call):
    """Its worst case is 300 tokens in and 100 out. `script` gives a Model's usage, error or coroutine function."""

    def __init__(self, demand=None, **script):
        self.wants, self.script, self.asked = Demand(44, 100)._replace(**demand or {}), script, []
        self.arrived = asyncio.Event()

    def demand(self, target):
        return self.wants

    async def attempt(self, target, output_limit):
        self.asked.append((target.spec.name, output_limit))
        self.arrived.set()
        outcome = self.script.get(target.spec.name, USED)
        if isinstance(outcome, Exception):
            raise outcome
        return (await outcome() and USED) if callable(outcome) else outcome


@pytest.fixture
def gateway():
    return Gateway()


async def in_flight(gateway, demand=None):
    """A request that the provider holds, and a coroutine function that lets it end."""
    release = asyncio.Event()
    request = Request(demand, a=release.wait)
    task = asyncio.create_task(gateway.serve(request))
    await request.arrived.wait()

    async def finish():
        release.set()
        return await task

    return task, finish


# Prices and worst cases


async def test_cached_tokens_are_counted_once_each_at_its_own_price(gateway):
    gateway.apply(model(price=price(4, 10, cached_input=1)))

    receipt = await gateway.serve(Request(a=Tokens(100, 2, cached=60, cache_write=20, cache_write_1h=10)))

    assert receipt.cost == 10 * 4 + 60 * 1 + 20 * 5 + 10 * 8 + 2 * 10
    assert await gateway.balance() == (receipt.cost, 0, 0)


async def test_a_price_change_does_not_reprice_a_call_in_flight(gateway):
    gateway.apply(model())
    _, finish = await in_flight(gateway)
    gateway.apply(model(price=price(2, 2)))

    assert ((await finish()).cost, (await gateway.serve()).cost) == (15, 30)


@pytest.mark.parametrize(
    ("demand", "fields", "worst"),
    [
        ({}, {}, 400),
        ({"choices": 3}, {}, 600),
        ({"output_limit": 0}, {}, 300),
        ({"output_limit": None}, {}, 300 + 4096),
        ({"output_limit": None}, {"max_output_tokens": 9000}, 9300),
        ({}, {"max_output_tokens": 50}, 350),
        ({"images": 2}, {}, 100 + (300 + 2 * IMAGE_TOKENS) * 1.25),
        ({"opaque": "a file"}, {"context_tokens": 8000}, 10_100),
        ({"writes_cache": True}, {}, 700),
        ({}, {"price": price(cache_write=3)}, 1000),
        ({}, {"parameters": {"stop": "x" * 974}}, 1725),
    ],
)
async def test_the_reservation_covers_all_that_can_be_billed(gateway, demand, fields, worst):
    gateway.apply(model(**fields), budget(10**6))

    _, finish = await in_flight(gateway, demand)

    assert await gateway.balance() == (0, 0, worst)
    await finish()


@pytest.mark.parametrize(
    ("demand", "fields", "code"),
    [
        ({}, {"price": None}, "model_unpriced"),
        ({"unbounded": "the tool web_search"}, {}, "cost_unbounded"),
        ({"opaque": "a file"}, {}, "cost_unbounded"),
        ({}, {"parameters": {"web_search_options": {}}}, "cost_unbounded"),
        ({}, {"parameters": {"search_parameters": {"mode": "on"}}}, "cost_unbounded"),
        ({}, {"parameters": {"service_tier": "priority"}}, "cost_unbounded"),
    ],
)
async def test_a_cost_without_a_bound_is_refused_only_under_a_budget(gateway, demand, fields, code):
    gateway.apply(model(**fields), budget(10**6, key=BO.key_id))

    refused = await gateway.refusal(Request(demand), caller=BO)

    assert (refused.code, refused.http_status) == (code, 403)
    assert (await gateway.serve(Request(demand))).tokens == USED


@pytest.mark.parametrize(("limit", "sent"), [(None, None), (10**6, 4096), (2300, 1024), (600, 300)])
async def test_an_open_output_limit_is_set_to_what_the_budget_affords(gateway, limit, sent):
    gateway.apply(model(), *([budget(limit)] if limit else []))

    await gateway.serve(request := Request({"output_limit": None}))

    assert request.asked == [("a", sent)]


@pytest.mark.parametrize("demand", [{"output_limit": None}, {"output_limit": 4000}])
async def test_a_spent_budget_is_a_402_and_a_callers_own_limit_is_never_lowered_to_fit(gateway, demand):
    gateway.apply(model(), budget(2300 if demand["output_limit"] else 500))

    refused = await gateway.refusal(request := Request(demand))

    assert (refused.http_status, refused.retry_after, request.asked) == (402, 0, [])
    assert "`cap`" in str(refused)


# Settlement


async def test_a_request_waits_for_calls_in_flight_and_is_then_told_to_retry(gateway):
    gateway.apply(model(), budget(500))
    _, finish = await in_flight(gateway)
    waiting = asyncio.create_task(gateway.refusal())
    await asyncio.sleep(0)
    gateway.now += BUSY_SECONDS * SECOND
    assert ((refused := await waiting).code, refused.http_status) == ("budget_busy", 429)

    waiting = asyncio.create_task(gateway.serve())
    await asyncio.sleep(0)
    await finish()
    assert (await waiting).cost == 15


async def test_a_cancelled_request_leaks_no_reservation_and_its_usage_does_not_vanish(gateway):
    gateway.apply(model())
    task, _ = await in_flight(gateway)

    task.cancel()
    await asyncio.wait([task])

    assert await gateway.balance() == (0, 400, 0)
    assert [each.cause for each in await gateway.ledger.pending("acme", None, 9)] == ["interrupted"]


@pytest.mark.parametrize("written", [True, False])
async def test_a_reservation_that_cannot_be_written_is_a_retryable_refusal(gateway, written):
    gateway.apply(model())
    reserve = gateway.ledger.reserve

    async def lose_the_connection(*arguments):
        if written:
            await reserve(*arguments)
        raise Unavailable("PostgreSQL cannot be reached.")

    gateway.ledger.reserve = lose_the_connection
    refused = await gateway.refusal(request := Request())

    assert (refused.http_status, refused.retry_after, request.asked) == (503, 1, [])
    assert await gateway.balance() == (0, 0, 0)


async def test_a_ledger_that_hangs_does_not_keep_a_request_waiting(gateway, monkeypatch):
    monkeypatch.setattr(dispatch, "RESERVE_SECONDS", 0)
    gateway.apply(model())
    gateway.ledger.reserve = lambda *_: asyncio.Event().wait()

    assert (await gateway.refusal()).http_status == 503


async def test_an_answer_without_usage_gets_a_flagged_estimate(gateway):
    gateway.apply(model())
    request = Request(a=None)
    request.answer_bytes = 30

    assert (await gateway.serve(request))[1:] == (Tokens(15, 11), Decimal(26), True)


async def test_a_deadline_cuts_the_attempt_and_leaves_it_pending(gateway):
    gateway.apply(model(fallbacks=["b"]), model("b"))

    refused = await gateway.refusal(request := Request(a=asyncio.Event().wait), timeout=0.01)

    assert (refused.code, request.asked) == ("deadline_exceeded", [("a", 100)])
    assert await gateway.balance() == (0, 400, 0)


# Routing


async def test_calls_spread_by_weight(gateway):
    gateway.apply(model(weights={"b": 3, "c": 0}), model("b"), model("c"))

    shares = Counter([await gateway.answerer() for _ in range(400)])

    assert shares == {"a": pytest.approx(100, abs=30), "b": pytest.approx(300, abs=30)}
    assert {await gateway.answerer(b=DOWN) for _ in range(4)} == {"a"}


async def test_each_attempt_is_reserved_and_billed_at_its_own_models_price(gateway):
    gateway.apply(model(fallbacks=["b", "c"]), model("b"), model("c", price=price(2, 2)))

    assert await gateway.answerer(a=SILENT, b=DOWN) == "c"
    assert await gateway.balance() == (30, 400, 0)


async def test_there_is_no_fallback_after_the_first_token_or_for_a_bad_request(gateway):
    gateway.apply(model(fallbacks=["b"]), model("b"))
    begun = Request(a=SILENT)
    begun.begun = True

    for request in (begun, Request(a=ProviderError("provider_rejected", "bad"))):
        with pytest.raises(ProviderError):
            await gateway.serve(request)
        assert request.asked == [("a", 100)]


async def test_a_fallback_does_not_get_round_the_budget(gateway):
    gateway.apply(model(fallbacks=["b", "c"]), model("b", price=None), model("c", price=price(9, 9)), budget(1000))

    with pytest.raises(ProviderError, match="down"):
        await gateway.serve(request := Request(a=DOWN))

    assert request.asked == [("a", 100)]


async def test_a_failing_model_is_passed_over_until_one_probe_succeeds(gateway):
    gateway.apply(model(fallbacks=["b"]), model("b"))
    for _ in range(FAILURES_TO_OPEN):
        await gateway.answerer(a=DOWN)
    assert await gateway.answerer() == "b"

    gateway.now += OPEN_SECONDS * SECOND
    await gateway.serve(probe := Request(a=DOWN))
    assert (len(probe.asked), await gateway.answerer()) == (2, "b")

    gateway.now += OPEN_SECONDS * SECOND
    _, finish = await in_flight(gateway)
    assert await gateway.answerer() == "b"
    await finish()
    assert await gateway.answerer() == "a"


async def test_an_open_circuit_is_still_the_last_resort(gateway):
    gateway.apply(model(fallbacks=["b"]), model("b"))
    for _ in range(FAILURES_TO_OPEN):
        await gateway.answerer(a=DOWN)

    assert await gateway.answerer(b=DOWN) == "a"


# Rate limits


@pytest.mark.parametrize(("scope", "bo_waits"), [({}, True), ({"per_key": True}, False), ({"key": "key_ana"}, False)])
async def test_each_replica_admits_its_share_of_the_requests(gateway, scope, bo_waits):
    gateway.apply(model(fallbacks=["b"]), model("b"), RateLimit(name="pace", requests_per_minute=4, **scope))
    gateway.replicas = 2
    assert [await gateway.answerer(a=DOWN) for _ in range(2)] == ["b", "b"]

    refused = await gateway.refusal()
    assert (refused.http_status, refused.retry_after) == (429, 30)
    [bos] = await asyncio.gather(gateway.serve(caller=BO), return_exceptions=True)
    assert isinstance(bos, Refused) == bo_waits
    gateway.now += 30 * SECOND
    assert await gateway.answerer() == "a"


async def test_later_calls_wait_for_the_tokens_that_one_overdrew(gateway):
    gateway.apply(model(), RateLimit(name="pace", tokens_per_minute=60))
    await gateway.serve(Request(a=Tokens(60, 19)))

    assert (await gateway.refusal()).retry_after == 20


async def test_a_call_that_reached_no_provider_uses_up_no_rate(gateway):
    gateway.apply(model(), budget(500), RateLimit(name="pace", requests_per_minute=1))

    assert (await gateway.refusal(Request({"output_limit": 999}))).code == "budget_exceeded"
    assert await gateway.answerer() == "a"


# Keys


class Control:
    def __init__(self):
        self.valid, self.questions = {key_digest("ana's")}, 0

    async def ask(self, request):
        self.questions += 1
        found = self.valid.intersection(request.digests)
        return GetKeysResponse(keys=[KeyHolder(digest=d, tenant="acme", id="key_ana", subject="ana") for d in found])


async def test_a_key_is_asked_about_again_once_the_answer_is_stale(monkeypatch):
    keys = Keyring((control := Control()).ask)
    assert [await keys.holder("ana's") for _ in range(3)] == [ANA] * 3
    assert control.questions == 1

    monkeypatch.setattr(keyring, "FRESH_SECONDS", 0)
    keys = Keyring(control.ask)
    assert await keys.holder("ana's") == ANA
    control.valid.clear()
    assert await keys.holder("ana's") is None


async def test_unknown_keys_neither_hammer_control_nor_keep_a_known_one_waiting(monkeypatch):
    monkeypatch.setattr(keyring, "FRESH_SECONDS", 0)
    keys = Keyring((control := Control()).ask)
    await keys.holder("ana's")

    flood = asyncio.gather(*(keys.holder(f"mistyped{n}") for n in range(3000)))
    await asyncio.sleep(0)

    assert await keys.holder("ana's") == ANA
    assert not flood.done()
    assert set(await flood) == {None}
    assert control.questions == 2 + 3
