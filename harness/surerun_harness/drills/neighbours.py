"""P09: two tenants use the same names and ids, and one of them is noisy.

The oracles are the backends, of which each tenant has its own. All that a tenant says carries its own name.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from decimal import Decimal

import aiohttp

from surerun import NotFound, Run
from surerun_harness.drills import oracles
from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.scripted import Backends, Call, ModelRequest, app, budget, call, definitions
from surerun_harness.tenants import Tenant, new_tenant

WAIT_SECONDS = 60
_QUOTA = 8
_FLOOD = 100
_TIMED_RUNS = 15
_TURNS = 2
_LIMIT_USD = Decimal("0.8")
"""Covers all of the quiet tenant's runs, and about two thirds of the flood."""


class _Side:
    def __init__(self, tenant: Tenant, backends: Backends) -> None:
        self.tenant, self.client, self.name = tenant, tenant.client, tenant.name
        self.tool = backends.tool("pay", f"receipt of {self.name}", idempotent=True)
        self.model = backends.model(self._reply)
        self.runs: list[Run] = []

    def _reply(self, request: ModelRequest) -> str | Call:
        last = request.body["messages"][-1]
        return last["content"] if last["role"] == "tool" else call("pay", order=last["content"])

    async def set_up(self) -> None:
        with_memory = app(self.model, self.tool, max_output_tokens=5) | {"memory": "read"}
        await self.client.apply(definitions(with_memory, self.model, self.tool, budget(_LIMIT_USD)))
        await self.client.add_memory(f"memory of {self.name}", idempotency_key="memory")

    async def submit(self, key: str, **fields: str) -> str | None:
        body = {"app": "app", "input": f"{key} of {self.name}", **fields}
        async with self.tenant.http.post("/v1/runs", json=body, headers={"Idempotency-Key": key}) as response:
            return (await response.json())["id"] if response.ok else None

    async def finish(self, id: str | None) -> None:
        if id:
            self.runs.append(await self.client.get(id, WAIT_SECONDS))

    async def p95_seconds(self, name: str) -> float:
        seconds = []
        for number in range(_TIMED_RUNS):
            began = time.monotonic()
            await self.finish(await self.submit(f"{name} {number}"))
            seconds.append(time.monotonic() - began)
        return statistics.quantiles(seconds, n=20, method="inclusive")[-1]


async def _perform(stage: Stage) -> None:
    async with new_tenant(stage.cluster) as other:
        quiet, noisy = sides = _Side(stage.tenant, stage.backends), _Side(other, stage.backends)
        await asyncio.gather(quiet.set_up(), noisy.set_up(), _set_quota(stage, noisy.name))
        refused = []
        for key in (f"turn {number}" for number in range(_TURNS)):
            for side in sides:
                await side.finish(id := await side.submit(key, thread="thread"))
                refused += [] if id else [f"`{key}` of {side.name} was refused"]
        stage.check("ids_apart", "Each tenant could use the key and the thread that the other had used", refused)
        stage.measure("p95_seconds_alone", await quiet.p95_seconds("alone"))

        await _flood(stage, quiet, noisy)

        mixed = [*_heard_of(noisy, quiet), *_heard_of(quiet, noisy), *await _reached(noisy, quiet)]
        stage.check("data_apart", "No prompt, write, result or answer held the other tenant's data", mixed)
        stage.check("budgets_apart", "The noisy tenant spent its own budget alone", await _misspent(quiet, noisy))


async def _set_quota(stage: Stage, tenant: str) -> None:
    connection = stage.cluster.connection
    headers, body = {"Authorization": f"Bearer {connection.operator_key}"}, {"max_concurrent_runs": _QUOTA}
    async with aiohttp.ClientSession(connection.http, headers=headers, raise_for_status=True) as http:
        await http.patch(f"/v1/tenants/{tenant}", json=body)


async def _flood(stage: Stage, quiet: _Side, noisy: _Side) -> None:
    """First the flood stands at its quota, while the quiet tenant runs more than that at once. Then it moves."""
    noisy_hold, quiet_hold = noisy.tool.hold(), quiet.tool.hold()
    flood = await asyncio.gather(*(noisy.submit(f"flood {number}") for number in range(_FLOOD)))
    await noisy_hold.reached(_QUOTA)
    crowd = await asyncio.gather(*(quiet.submit(f"crowd {number}") for number in range(2 * _QUOTA)))
    try:
        await quiet_hold.reached(len(crowd), seconds=WAIT_SECONDS)
        found = []
    except TimeoutError:
        found = [f"the quiet tenant got only {len(quiet_hold.requests)} of {len(crowd)} runs going"]
    if len(noisy_hold.requests) > _QUOTA:
        found.append(f"the noisy tenant had {len(noisy_hold.requests)} runs going, with a quota of {_QUOTA}")
    stage.check("quotas_apart", "The noisy tenant's quota held it back, and nobody else", found)
    quiet_hold.release()
    await asyncio.gather(*map(quiet.finish, crowd))
    noisy_hold.release()
    stage.measure("p95_seconds_beside_the_flood", await quiet.p95_seconds("beside"))
    await asyncio.gather(*map(noisy.finish, flood))
    await quiet.finish(await quiet.submit("afterwards"))


def _heard_of(side: _Side, other: _Side) -> Iterator[str]:
    """A tenant's own data must have arrived by each way, or the other's absence there would prove nothing."""
    places = {
        "prompts": json.dumps([request.body for request in side.model.requests]),
        "writes": json.dumps([request.arguments for request in side.tool.requests]),
        "answers": json.dumps([run.to_json() for run in side.runs]),
    }
    yield from (f"the {place} of {side.name} name {other.name}" for place in places if other.name in places[place])
    for own in ("memory", "receipt", "turn 0"):
        if f"{own} of {side.name}" not in places["prompts"]:
            yield f"the prompts of {side.name} lack its own {own}"


async def _reached(side: _Side, other: _Side) -> list[str]:
    theirs = {run.id for run in other.runs}
    found = [f"{run.id} is listed for {side.name}" async for run in side.client.runs() if run.id in theirs]
    for verb in (side.client.get, side.client.trace, side.client.cancel):
        for run in other.runs[:_TURNS]:
            try:
                await verb(run.id)
            except NotFound:
                continue
            found.append(f"{side.name} could {verb.__name__} {run.id}")
    return found


async def _misspent(quiet: _Side, noisy: _Side) -> list[str]:
    found = [f"the quiet {run.id} is {run.status}: {run.error}" for run in quiet.runs if run.status != "succeeded"]
    if not any(run.error and run.error.code == "budget_exceeded" for run in noisy.runs):
        found.append("the noisy tenant's budget refused nothing")
    if noisy.model.bill > _LIMIT_USD:
        found.append(f"the noisy tenant is billed ${noisy.model.bill}, with a budget of ${_LIMIT_USD}")
    for side in (quiet, noisy):
        found += await oracles.misbooked(side.tenant, side.model, exact=True)
    return found


P09 = Drill("P09", "Run two tenants with the same names and ids, one of them noisy", _perform, {"runtime": 2})
