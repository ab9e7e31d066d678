"""P03: a worker that is paused past its lease, and then resumed, can do nothing more to its runs.

The oracles are the backends' counts, and the runtime's tables as the database's administrator sees them.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from google.protobuf.message import Message
from psycopg import AsyncConnection

from surerun_harness.drills import claims
from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.scripted import Hold, call
from surerun_harness.waiting import eventually
from surerun_internal.v1.gateways_pb2 import CompleteRequest, CompleteResponse, InvokeRequest, InvokeResponse, Origin
from surerun_kernel.errors import Fenced
from surerun_kernel.rpc.link import Link

_HELD, _CONTENDED = 12, 12
_LAST_TURN = 3
_STALE = "stale"
_UNUSED_STEP = 1000


class _Scene:
    """Held runs stand in a model call, a read or a write. Contended ones keep falling due, for any replica to claim."""

    def __init__(self, stage: Stage) -> None:
        backends = stage.backends
        self.read, self.write = backends.tool("read", effect="read"), backends.tool("write")
        self.model = backends.model(
            lambda request: call("read", run=request.input), lambda request: call("write", run=request.input), "Done."
        )
        self.held = [f"held {n}" for n in range(_HELD)]
        self.contended = [f"contended {n}" for n in range(_CONTENDED)]
        self.first_holds: list[Hold[Any]] = [
            *(self.model.hold(input=input, turn=1) for input in self.held[0::3]),
            *(self.read.hold(arguments={"run": input}) for input in self.held[1::3]),
            *(self.write.hold(arguments={"run": input}, midway=True) for input in self.held[2::3]),
        ]
        self.last_holds = [self.model.hold(input=input, turn=_LAST_TURN) for input in self.held]
        for input in self.contended:
            for turn in range(1, _LAST_TURN + 1):
                self.model.fail(429, times=2, input=input, turn=turn)


class _Tables:
    def __init__(self, connection: AsyncConnection[Any], tenant: str) -> None:
        self._connection = connection
        self._tenant = tenant

    async def _rows(self, query: str, *parameters: object) -> list[Any]:
        return await (await self._connection.execute(query, parameters)).fetchall()

    async def registers(self) -> list[tuple[str, int, str | None, int]]:
        return await self._rows("SELECT run, epoch, owner, revision FROM runtime.runs WHERE tenant = %s", self._tenant)

    async def lease(self, holder: str) -> tuple[str, float]:
        query = "SELECT address, extract(epoch FROM expires_at)::float8 FROM runtime.leases WHERE holder = %s"
        address, expires_at = (await self._rows(query, holder))[0]
        return address, expires_at

    async def contents(self, runs: list[str]) -> dict[str, Any]:
        rows = await self._rows(
            "SELECT run, epoch, owner, revision, head, ARRAY(SELECT envelope FROM runtime.events e"
            " WHERE (e.tenant, entity) = (r.tenant, run) ORDER BY revision)"
            " FROM runtime.runs r WHERE tenant = %s AND run = ANY (%s)",
            self._tenant,
            runs,
        )
        return {run: rest for run, *rest in rows}


async def _perform(stage: Stage) -> None:
    scene, client = _Scene(stage), stage.tenant.client
    await stage.tenant.deploy(scene.model, scene.read, scene.write)
    async with _observed(stage) as (tables, reads):
        held = [(await client.submit("app", input)).id for input in scene.held]
        await asyncio.gather(*(hold.reached() for hold in scene.first_holds))
        registers = await tables.registers()
        contended = [(await client.submit("app", input)).id for input in scene.contended]
        [(holder, _)] = Counter(owner for _, _, owner, _ in registers if owner).most_common(1)
        lost = {run: epoch for run, epoch, owner, _ in registers if owner == holder}

        await _replace(stage, scene, tables, holder, list(lost))
        await _call_as_former_owner(stage, scene, *next(iter(lost.items())))
        scene.model.heal()
        runs = await asyncio.gather(*(client.wait(run, 30) for run in held + contended))

    stage.check("all_succeed", "Every run succeeded", (f"{r.id} is {r.status}" for r in runs if r.output != "Done."))
    done = Counter(f"the write of `{effect.arguments['run']}`" for effect in scene.write.effects)
    done += Counter(f"turn {asked.turn} of `{asked.input}`" for asked in scene.model.requests if asked.billed)
    stage.check(
        "nothing_repeated",
        "No write and no model call was made twice",
        (f"{what} was made {times} times" for what, times in done.items() if times > 1),
    )
    logs = {run: await _log_of(stage, run) for run in held + contended}
    stage.check(
        "linearizable",
        "The history of claims is linearizable",
        (f"{run}: {found}" for run, log in logs.items() for found in claims.violations(log, reads[run])),
    )
    stage.measure("runs_taken_over", len(lost))
    stage.measure("claims_checked", sum(append.claims for log in logs.values() for append in log))
    stage.measure("reads_checked", sum(map(len, reads.values())))


async def _replace(stage: Stage, scene: _Scene, tables: _Tables, holder: str, runs: list[str]) -> None:
    """The former owner wakes to find its calls answered, while the new one stands still in a later call."""
    cluster = stage.cluster
    address, _ = await tables.lease(holder)
    [former] = [name for name in cluster.processes("runtime") if cluster.address(name) == address]
    await cluster.pause(former)
    try:
        paused_at = time.monotonic()
        for hold in scene.first_holds:
            hold.release()
        await asyncio.gather(*(hold.reached() for hold in scene.last_holds))
        stage.measure("takeover_seconds", time.monotonic() - paused_at)
        before = await tables.contents(runs)
    finally:
        await cluster.resume(former)

    expiries: set[float] = set()

    async def has_had_its_turn() -> bool:
        expiries.add((await tables.lease(holder))[1])
        return len(expiries) > 2

    await eventually(has_had_its_turn, f"{former} to renew its lease twice")
    after = await tables.contents(runs)
    stage.check(
        "commits_nothing",
        "The resumed worker committed nothing",
        (f"{run} changed while its new owner stood still" for run in runs if after[run] != before[run]),
    )


async def _call_as_former_owner(stage: Stage, scene: _Scene, run: str, epoch: int) -> None:
    """A worker stops at its first refused commit. So the drill sends the calls that could have been on their way."""
    cluster, tenant = stage.cluster, stage.tenant
    [key], [app] = await tenant.client.keys(), await tenant.client.apps()
    origin = Origin(tenant=tenant.name, run=run, epoch=epoch, release=app.release, key_id=key.id, subject=key.subject)

    async def answered(gateway: str, request: Message, response_type: type[Message]) -> list[str]:
        link = Link(gateway, cluster.address(gateway), cluster.connection.service_token)
        try:
            await link.ask(request, response_type, 30)
        except Fenced:
            return []
        finally:
            await link.close()
        return [f"{gateway} served epoch {epoch} of {run}"]

    messages = b'[{"role": "user", "content": "%b"}]' % _STALE.encode()
    request = CompleteRequest(origin=origin, step=_UNUSED_STEP, attempt=1, messages=messages)
    found = await answered("model-gateway", request, CompleteResponse)
    found += ["the provider got the call" for asked in scene.model.requests if asked.input == _STALE]
    stage.check("model_call_refused", "The model gateway refused the former owner's call", found)
    for step, tool in enumerate((scene.read, scene.write), _UNUSED_STEP + 1):
        invoke = InvokeRequest(origin=origin, step=step, attempt=1, tool=tool.name, arguments=f'{{"run": "{_STALE}"}}')
        found = await answered("tool-gateway", invoke, InvokeResponse)
        found += ["the backend got the call" for asked in tool.requests if asked.arguments["run"] == _STALE]
        stage.check(f"{tool.name}_refused", f"The tool gateway refused the former owner's {tool.name}", found)


@asynccontextmanager
async def _observed(stage: Stage) -> AsyncIterator[tuple[_Tables, dict[str, list[claims.Read]]]]:
    """Reads every run's register again and again, on a clock of the drill's own."""
    reads: dict[str, list[claims.Read]] = defaultdict(list)
    async with await AsyncConnection.connect(stage.cluster.connection.database, autocommit=True) as connection:
        tables, over = _Tables(connection, stage.tenant.name), asyncio.Event()

        async def observe() -> None:
            while not over.is_set():
                began, registers = time.monotonic(), await tables.registers()
                for run, epoch, owner, revision in registers:
                    reads[run].append(claims.Read(began, time.monotonic(), epoch, owner, revision))
                await asyncio.sleep(0.01)

        observer = asyncio.create_task(observe())
        try:
            yield tables, reads
        finally:
            over.set()
            await observer


async def _log_of(stage: Stage, run: str) -> list[claims.Append]:
    return [claims.Append(e.sequence, e.epoch, e.type == "run.claimed") for e in await stage.tenant.events(run)]


P03 = Drill("P03", "Pause a worker, let another take over, and resume the first", _perform, {"runtime": 2})
