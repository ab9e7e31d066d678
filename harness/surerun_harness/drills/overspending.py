"""P10: no crowd of callers overspends a budget, whatever happens to their calls.

The oracle is the provider's own bill. Only output is priced, so that a reservation is at most twice what its answer
costs, and often exactly that: no slack could hide a call that the ledger missed.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import cycle

import aiohttp

from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.scripted import ScriptedModel, budget, definitions
from surerun_harness.scripted.model import OUTPUT_TOKENS
from surerun_harness.waiting import lasting

CATCH_UP_SECONDS = 30
LIMIT = 650 * ScriptedModel.cost_per_answer

_CALLERS = 200
_ANSWER = ScriptedModel.cost_per_answer
_MOST_TRIES = 6
_FATES = ("answered", "abandoned", "stalled", "answered", "held", "failed", "answered", "cut", "held", "abandoned")
"""What becomes of a call. Each is also its text, by which the provider knows what to do."""


@dataclass(slots=True)
class _Crowd:
    http: aiohttp.ClientSession
    gateways: tuple[str, ...]
    outcomes: Counter[str] = field(default_factory=Counter)

    async def call(self, caller: int, fate: str) -> str:
        """Every ten callers have all the fates. They go to the replicas by turns, and have one of two limits."""
        body = {
            "model": "impatient" if fate == "stalled" else "model",
            "messages": [{"role": "user", "content": fate}],
            "max_tokens": OUTPUT_TOKENS * (2 if caller % 3 == 0 else 1),
            "stream": fate == "abandoned" or caller % 4 < 2,
        }
        gateway = self.gateways[caller // len(_FATES) % len(self.gateways)]
        try:
            async with self.http.post(f"{gateway}/chat/completions", json=body) as response:
                if response.ok and fate == "abandoned":
                    await response.content.readany()
                    response.close()
                    outcome = "abandoned"
                else:
                    broken = b'"error"' in await response.read()
                    outcome = ("broken" if broken else "answered") if response.ok else f"status_{response.status}"
        except aiohttp.ClientError:
            outcome = "disconnected"
        self.outcomes[outcome] += 1
        return outcome

    async def until_refused(self, caller: int, fate: str) -> bool:
        for _ in range(_MOST_TRIES):
            if await self.call(caller, fate) == "status_402":
                return True
        return False


async def _perform(stage: Stage) -> None:
    price = {"input_per_million": 0, "output_per_million": str(_ANSWER * 10**6 / OUTPUT_TOKENS)}
    model = stage.backends.model("Several words follow.", price=price)
    impatient = stage.backends.model("Several words follow.", name="impatient", price=price, timeout=1)
    impatient.hold(midway=True)
    model.delay(0.2, midway=True)
    model.fail(503, times=10**6, input="failed")
    model.hang_up(times=10**6, midway=True, input="cut")
    await stage.tenant.client.apply(definitions(model, impatient, budget(LIMIT)))

    callers = list(zip(range(_CALLERS), cycle(_FATES)))
    headers, connector = (
        {"Authorization": f"Bearer {stage.tenant.key}"},
        aiohttp.TCPConnector(limit=0, force_close=True),
    )
    async with aiohttp.ClientSession(headers=headers, connector=connector) as http:
        crowd = _Crowd(http, stage.cluster.connection.gateways)
        for replica in stage.cluster.processes("model-gateway"):
            hold = model.hold(midway=True, input="held")
            wave = asyncio.gather(*(crowd.call(*caller) for caller in callers))
            await hold.reached(_CALLERS // len(_FATES) * _FATES.count("held") * 3 // 4)
            await stage.cluster.kill(replica)
            hold.release()
            await wave
            await stage.cluster.serving()
        fates = (fate if fate != "failed" else "answered" for _, fate in callers)
        refused = await asyncio.gather(*(crowd.until_refused(*caller) for caller in enumerate(fates)))

    bill = model.bill + impatient.bill
    stage.check("within_budget", "The provider's bill is within the budget", [f"${bill} of ${LIMIT}"] * (bill > LIMIT))
    stage.check(
        "all_refused",
        "Every caller went on until it got a 402",
        (f"caller {caller} did not" for caller, was in enumerate(refused) if not was),
    )
    await _check_ledger(stage, bill)
    stage.measure("budget_usd", float(LIMIT))
    stage.measure("bill_usd", float(bill))
    for outcome, count in sorted(crowd.outcomes.items()):
        stage.measure(f"calls_{outcome}", count)


async def _check_ledger(stage: Stage, bill: Decimal) -> None:
    client = stage.tenant.client

    async def differences() -> list[str]:
        usage = await client.usage()
        covered = not usage.reserved_usd and usage.spent_usd <= bill <= usage.spent_usd + usage.pending_usd
        return [] if covered else [f"the bill is ${bill}, and the ledger has {usage.to_json()}"]

    claim = "Nothing stays reserved, nothing is booked that was not billed, and the rest of the bill is pending"
    stage.check("ledger", claim, await lasting(differences, seconds=CATCH_UP_SECONDS))
    usage, charges = await client.usage(), [charge async for charge in client.pending_charges()]
    booked = usage.spent_usd + usage.pending_usd
    stage.check(
        "budget_used", "The 402s came only once the budget was used", [f"${booked}"] * (booked + 2 * _ANSWER <= LIMIT)
    )
    causes = {charge.cause for charge in charges}
    stage.check(
        "faults_pending",
        "Timeouts, cut streams and killed replicas left pending charges, and clients that left did not",
        [f"the causes are {sorted(causes)}"] * (causes != {"provider_timeout", "stream_cut", "gateway_lost"}),
    )
    stage.measure("spent_usd", float(usage.spent_usd))
    stage.measure("pending_usd", float(usage.pending_usd))

    unbooked, ids = max(int((bill - usage.spent_usd) / _ANSWER), 0), [charge.id for charge in charges]
    for some, cost in ((ids[:unbooked], _ANSWER), (ids[unbooked:], Decimal(0))):
        if some:
            await client.reconcile(some, cost_usd=cost)
    after, [total] = await client.usage(), await client.usage_report()
    amounts = [(each.spent_usd, each.pending_usd) for each in (after, total)]
    stage.check(
        "reconciled",
        "Once reconciled with the bill, the ledger and its report equal it",
        (f"${spent} is spent and ${pending} pending" for spent, pending in amounts if (spent, pending) != (bill, 0)),
    )


P10 = Drill(
    "P10", "Crowd a budget through two gateways, with timeouts, disconnects and kills", _perform, {"model-gateway": 2}
)
