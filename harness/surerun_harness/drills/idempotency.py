"""P01: a request that is repeated under one key makes one run.

The oracle is the tool backend, which ignores idempotency keys and so has one effect for each run there is.
"""

import asyncio
import json
from collections import Counter
from typing import NamedTuple
from urllib.parse import urlsplit

from surerun import Conflict
from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.scripted import call
from surerun_harness.tenants import Tenant

_RACERS = 32
_REFUSED = "refused"


class _Answer(NamedTuple):
    input: str
    run: str
    """Or `_REFUSED`."""


async def _perform(stage: Stage) -> None:
    tenant = stage.tenant
    charge = stage.backends.tool("charge")
    await tenant.deploy(stage.backends.model(lambda request: call("charge", order=request.input), "Done."), charge)

    inputs = {"together": ["together"] * _RACERS, "rivals": ["rivals/a", "rivals/a", "rivals/b", "rivals/b"] * 8}
    answers = {key: await _race(tenant, key, bodies) for key, bodies in inputs.items()}
    await _submit_unheard(stage, "lost")
    answers["lost"] = await _race(tenant, "lost", ["lost"] * 2)
    await _submit_unheard(stage, "crashed")
    await stage.cluster.kill(*stage.cluster.processes("control"))
    await stage.cluster.serving()
    answers["crashed"] = await _race(tenant, "crashed", ["crashed"] * 2)
    changed = [answer for key in answers for answer in await _race(tenant, key, [f"{key}/changed"] * 2)]

    await asyncio.gather(*[tenant.client.wait(run.id, 60) async for run in tenant.client.runs()])
    orders = [effect.arguments["order"] for effect in charge.effects]
    effects = Counter(order.partition("/")[0] for order in orders)
    stage.check(
        "one_effect",
        "The backend saw one run for each key",
        (f"key `{key}` had {effects[key]} effects" for key in answers if effects[key] != 1),
    )
    runs = {key: {answer.run for answer in given if answer.input in orders} for key, given in answers.items()}
    stage.check(
        "same_answer",
        "Every repeat was answered with that run",
        (f"key `{key}` got {len(ids)} answers" for key, ids in runs.items() if len(ids) != 1 or _REFUSED in ids),
    )
    winner = next((order for order in orders if order.startswith("rivals")), None)
    others = changed + [answer for answer in answers["rivals"] if answer.input != winner]
    stage.check(
        "other_body_refused",
        "A different body under a used key was refused",
        (f"`{answer.input}` was admitted as {answer.run}" for answer in others if answer.run != _REFUSED),
    )
    stage.measure("answered_requests", len(changed) + sum(map(len, answers.values())))


async def _race(tenant: Tenant, key: str, inputs: list[str]) -> list[_Answer]:
    """Sends all at once, by turns over HTTP and gRPC."""

    async def over_http(input: str) -> _Answer:
        body, headers = {"app": "app", "input": input}, {"Idempotency-Key": key}
        async with tenant.http.post("/v1/runs", json=body, headers=headers) as response:
            if response.status == 409:
                return _Answer(input, _REFUSED)
            response.raise_for_status()
            return _Answer(input, (await response.json())["id"])

    async def over_grpc(input: str) -> _Answer:
        try:
            return _Answer(input, (await tenant.client.submit("app", input, key)).id)
        except Conflict:
            return _Answer(input, _REFUSED)

    return await asyncio.gather(*((over_http, over_grpc)[n % 2](input) for n, input in enumerate(inputs)))


async def _submit_unheard(stage: Stage, key: str) -> None:
    """Hangs up once the answer begins, so the run exists and its id is lost."""
    address, body = urlsplit(stage.cluster.connection.http), json.dumps({"app": "app", "input": key})
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(
        f"POST /v1/runs HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {stage.tenant.key}\r\n"
        f"Idempotency-Key: {key}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    status = await reader.readline()
    writer.transport.abort()
    if b" 202 " not in status:
        raise ConnectionError(f"The request whose answer was to be lost got {status!r}.")


P01 = Drill("P01", "Repeat a request with one key, concurrently and after a lost response", _perform)
