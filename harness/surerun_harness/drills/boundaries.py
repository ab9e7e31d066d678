"""P02: a crash just before, and just after, each commit and each dispatch of a run.

The oracles are the backends, and the run's log as the database's administrator saw it at the moment of the crash.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from psycopg import AsyncConnection

from surerun import Run
from surerun_harness.drills import gates, oracles
from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.scripted import LOOKUP, ModelRequest, ScriptedModel, ScriptedTool, call
from surerun_harness.waiting import eventually
from surerun_kernel.database import schema_of

RECOVERY_SECONDS = 30
_COMMITS = {
    "admission": "run.queued",
    "decision": "model.completed",
    "result": "tool.completed",
    "end": "run.succeeded",
    "reservation": "calls",
    "settlement": "usage.settled",
    "intent": "effect.dispatched",
    "outcome": "effect.committed",
}
_TOOLS: dict[str, dict[str, Any]] = {
    "plain": {},
    "keyed": {"idempotent": True},
    "looked_up": {"http": {"lookup": LOOKUP}},
}
_CLAIMS = {
    "all_succeed": "Every run succeeded, with the backend's receipt",
    "steps_survive": "What was durable at a crash stayed in the run's log, and was not done again",
    "effects_once": "Every write took effect once, under one key",
    "reconciled": "A person was asked exactly when neither a key nor a lookup could settle a write",
}


@dataclass(frozen=True, slots=True)
class Crash:
    service: str
    side: str
    """`before` or `after`."""
    point: str
    """One of the commits, or where a backend does its work: the model's `answer` or the tool's `effect`."""
    tool: str = "plain"

    def __str__(self) -> str:
        return f"{self.service} killed {self.side} the {self.point}, with the {self.tool} tool"

    @property
    def needs_a_person(self) -> bool:
        """From its intent until its outcome, the journal cannot tell what became of a write."""
        unknown = self.service == "tool-gateway" and (self.side, self.point) not in (
            ("before", "intent"),
            ("after", "outcome"),
        )
        happened = (self.side, self.point) in (("after", "effect"), ("before", "outcome"))
        return unknown and self.tool != "keyed" and not (self.tool == "looked_up" and happened)


CRASHES = [
    Crash(service, side, point, tool)
    for service, points, tools in (
        ("runtime", ("admission", "answer", "decision", "effect", "result", "end"), ["plain"]),
        ("model-gateway", ("reservation", "answer", "settlement"), ["plain"]),
        ("tool-gateway", ("intent", "effect", "outcome"), list(_TOOLS)),
    )
    for tool in tools
    for point in points
    for side in ("before", "after")
]


class _Scene:
    """Each run makes one write, and answers with its receipt."""

    def __init__(self, stage: Stage, admin: AsyncConnection[Any], crashes: Sequence[Crash]) -> None:
        self._stage, self._admin = stage, admin
        self._crashes = {str(crash): crash for crash in crashes}
        self.model: ScriptedModel = stage.backends.model(self._write, lambda request: request.results[0])
        self.tools: dict[str, ScriptedTool] = {
            name: stage.backends.tool(name, lambda request: f"paid for {request.arguments['run']}", **fields)
            for name, fields in _TOOLS.items()
        }

    def _write(self, request: ModelRequest) -> Any:
        return call(self._crashes[request.input].tool, run=request.input)

    async def play(self, crash: Crash) -> list[tuple[str, str]]:
        """The claims that were violated, and how."""
        client = self._stage.tenant.client
        id, durable = await (self._crash_at_commit if crash.point in _COMMITS else self._crash_at_backend)(crash)
        run = await client.get(id, RECOVERY_SECONDS)
        if asked := run.status == "needs_attention":
            run = await self._resolve(crash, id)
        found = list(self._judge(crash, run, asked))
        if (await self._log(id))[: len(durable)] != durable:
            found.append(("steps_survive", "the log has lost or changed events"))
        return found

    async def _crash_at_commit(self, crash: Crash) -> tuple[str, list[bytes]]:
        tenant = self._stage.tenant
        async with gates.shut(self._admin, crash.service, tenant.name, _COMMITS[crash.point]) as gate:
            id = (await tenant.client.submit("app", str(crash))).id
            await gate.reached()
            lost = await self._kill(crash.service)
            await (gate.commit() if crash.side == "after" else gate.roll_back())
            durable = await self._log(id)
        await self._lapse(crash.service, lost)
        return id, durable

    async def _crash_at_backend(self, crash: Crash) -> tuple[str, list[bytes]]:
        """A request whose own gateway dies before the backend does its work is dropped there."""
        backend, midway = self.model if crash.point == "answer" else self.tools[crash.tool], crash.side == "after"
        hold = backend.hold(times=1, midway=midway)
        if crash.service != "runtime":
            backend.hang_up(midway=midway)
        id = (await self._stage.tenant.client.submit("app", str(crash))).id
        await hold.reached()
        lost = await self._kill(crash.service)
        durable = await self._log(id)
        hold.release()
        await self._lapse(crash.service, lost)
        return id, durable

    async def _kill(self, service: str) -> list[str]:
        """Returns the holders of the dead replicas' leases."""
        cluster = self._stage.cluster
        await asyncio.gather(*map(cluster.started, cluster.processes(service)))
        holders = await self._column(f"SELECT holder FROM {schema_of(service)}.leases WHERE expires_at > now()")
        await cluster.kill(*cluster.processes(service))
        return holders

    async def _lapse(self, service: str, holders: list[str]) -> None:
        """Saves waiting out a lease at each crash."""
        query = f"UPDATE {schema_of(service)}.leases SET expires_at = now() WHERE holder = ANY (%s) RETURNING holder"
        await self._column(query, holders)

    async def _resolve(self, crash: Crash, id: str) -> Run:
        client = self._stage.tenant.client
        [effect] = [effect async for effect in client.effects(id)]
        if any(done.key == effect.id for done in self.tools[crash.tool].effects):
            await client.resolve(effect.id, "committed", result=f"paid for {crash}")
        else:
            await client.resolve(effect.id, "retry")
        return await client.get(id, RECOVERY_SECONDS)

    def _judge(self, crash: Crash, run: Run, asked: bool) -> Iterator[tuple[str, str]]:
        tool, input = self.tools[crash.tool], str(crash)
        if f"paid for {input}" not in (run.output or ""):
            yield "all_succeed", f"the run is {run.status}: {run.error.message if run.error else run.output}"
        effects = sum(effect.arguments["run"] == input for effect in tool.effects)
        keys = {request.key for request in tool.requests if request.arguments["run"] == input}
        if (effects, len(keys)) != (1, 1):
            yield "effects_once", f"the write took effect {effects} times, under {len(keys)} keys"
        if asked != crash.needs_a_person:
            yield "reconciled", "a person was asked" if asked else "nobody was asked"
        # Only an answer that died with its gateway may be asked for again.
        turns = Counter(request.turn for request in self.model.requests if request.input == input)
        if turns != {1: 1 + (crash.service == "model-gateway" and crash.point == "answer"), 2: 1} and run.ended:
            yield "steps_survive", f"the model's turns were asked for {dict(turns)} times"

    async def _log(self, run: str) -> list[bytes]:
        query = "SELECT envelope FROM runtime.events WHERE (tenant, entity) = (%s, %s) ORDER BY revision"
        return await self._column(query, self._stage.tenant.name, run)

    async def _column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in await (await self._admin.execute(query, parameters)).fetchall()]

    async def settled(self) -> None:
        """Or a late settlement of one run would walk into the next one's gate."""

        async def nothing_reserved() -> bool:
            return not (await self._stage.tenant.client.usage()).reserved_usd

        await eventually(nothing_reserved, "the ledger to settle")


async def crash_at(crashes: Sequence[Crash], stage: Stage) -> None:
    """Leaves the cluster serving."""
    violations, logs = defaultdict(list), oracles.Logs(stage.cluster)
    async with await AsyncConnection.connect(stage.cluster.connection.database, autocommit=True) as admin:
        scene = _Scene(stage, admin, crashes)
        await stage.tenant.deploy(scene.model, *scene.tools.values(), attempts=2)
        for crash in crashes:
            await scene.settled()
            for name, how in await scene.play(crash):
                violations[name].append(f"{crash}: {how}")
    await stage.cluster.serving()
    for name, claim in _CLAIMS.items():
        stage.check(name, claim, violations[name])
    await oracles.check_ledger(stage, scene.model, exact=all(crash.service != "model-gateway" for crash in crashes))
    stage.check("no_errors", "No service logged an error", logs.errors())
    stage.measure("crashes", len(crashes))


async def _perform(stage: Stage) -> None:
    await crash_at(Random(stage.seed).sample(CRASHES, min(stage.size, len(CRASHES))), stage)


P02 = Drill("P02", "Crash before and after each commit and each dispatch", _perform, size=len(CRASHES))
