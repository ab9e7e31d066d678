"""CHAOS: runs that write, under random kills and pauses of every process.

The oracle is the tools' backend. One app's tools honour idempotency keys, and the other's carry out whatever arrives.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from random import Random

from surerun import AsyncClient, Conflict, Record, Run
from surerun_harness.drills import oracles
from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.drills.faults import Fault, Saboteur, draw
from surerun_harness.scripted import Call, ModelRequest, ScriptedTool, ToolRequest, call
from surerun_harness.waiting import eventually, lasting

SETTLE_SECONDS = 120
RUNS_FOR_EACH_FAULT = 25
_APPS = ("keyed", "plain")
_WRITES = (1, 2, 3, 4)
_APPROVED_EVERY = 5
_LONGEST_DELAY = 0.1
_ANSWER_SECONDS = 2 * _LONGEST_DELAY + 1
"""From a write's arrival until its outcome is durable, on a busy machine."""


def _receipt(input: str, number: int) -> str:
    return f"[{input} #{number}]"


def _receipt_for(write: ToolRequest | Record) -> str:
    return _receipt(write.arguments["run"], write.arguments["number"])


class _Workload:
    """A run writes, reads, writes twice at once, writes again, and answers with its receipts.

    In every fifth run, the last write needs approval.
    """

    def __init__(self, stage: Stage) -> None:
        backends, random = stage.backends, Random(stage.seed)
        self.model = backends.model(self._reply)
        self.read = backends.tool("read", "", effect="read")
        self.writes = {
            app: [
                backends.tool(app, _receipt_for, idempotent=app == "keyed"),
                backends.tool(f"{app}_approved", _receipt_for, idempotent=app == "keyed", approval="required"),
            ]
            for app in _APPS
        }
        for delay in (self.model.delay, *(tool.delay for tool in (self.read, *self.tools))):
            for midway in (False, True):
                delay(partial(random.uniform, 0, _LONGEST_DELAY), midway=midway)
        self.acknowledged: dict[str, str] = {}
        """Each run's input, by its id."""

    @property
    def tools(self) -> list[ScriptedTool]:
        return [tool for tools in self.writes.values() for tool in tools]

    def _reply(self, request: ModelRequest) -> str | list[Call]:
        app, number = request.input.split()
        first, second, third = (call(app, run=request.input, number=n) for n in _WRITES[:3])
        last = call(app if int(number) % _APPROVED_EVERY else f"{app}_approved", run=request.input, number=_WRITES[3])
        turns = [[first], [call("read")], [second, third], [last]]
        return turns[request.turn - 1] if request.turn <= len(turns) else "".join(request.results)

    async def submit(self, client: AsyncClient, input: str, after: float) -> None:
        await asyncio.sleep(after)
        self.acknowledged[(await client.submit(input.split()[0], input)).id] = input

    def is_writing(self) -> bool:
        """Both backends have just been sent a write."""
        since = time.monotonic() - _LONGEST_DELAY / 4
        return all(tool.requests and tool.requests[-1].at > since for tool, _ in self.writes.values())

    def arrivals(self, effect: Record) -> list[float]:
        """On the wall clock."""
        offset = time.time() - time.monotonic()
        return [r.at + offset for tool in self.tools for r in tool.requests[:] if r.arguments == effect.arguments]


async def _perform(stage: Stage) -> None:
    client, work, logs = stage.tenant.client, _Workload(stage), oracles.Logs(stage.cluster)
    for app, tools in work.writes.items():
        await stage.tenant.deploy(work.model, work.read, *tools, name=app)
    async with asyncio.TaskGroup() as people:
        approver = people.create_task(_approve_all(client))
        faults = await _storm(stage, work)
        calm_at = time.monotonic()
        await stage.cluster.serving()
        stuck = await lasting(lambda: _moving(client, work, "needs_attention"), seconds=SETTLE_SECONDS)
        stage.measure("settle_seconds", time.monotonic() - calm_at)
        stage.check("no_run_lost", "Unasked, every acknowledged run ended or came to wait for a person", stuck)

        doubtful = [effect async for effect in client.effects()]
        stage.check(
            "keys_suffice",
            "No write to the backend that honours keys needed attention",
            (f"{effect.id}: {effect.message}" for effect in doubtful if effect.tool.startswith("keyed")),
        )
        stage.check(
            "only_in_flight",
            "Only writes that were in flight at a fault needed attention",
            (f"{effect.id}: {effect.message}" for effect in doubtful if not _was_in_flight(effect, work, faults)),
        )
        if not stuck:
            await lasting(lambda: _resolve_all(client, work), seconds=SETTLE_SECONDS)
        approver.cancel()

    runs = await asyncio.gather(*map(client.get, work.acknowledged))
    stage.check("all_succeed", "Every run succeeded, with the backend's receipts", _failures(runs, work))
    stage.check("effects_once", "Every write took effect once", _miscounted_effects(runs, work))
    await oracles.check_ledger(stage, work.model, exact=False)
    await oracles.check_read_model(stage, runs)
    stage.check("chains", "The logs' hash chains are intact", (await client.verify_audit()).problems)
    stage.check("no_errors", "No service logged an error", logs.errors())
    _measure(stage, work, faults, doubtful)


async def _storm(stage: Stage, work: _Workload) -> list[Fault]:
    """Each fault strikes a new wave of runs. Two in three wait for writes to be in flight, and the rest for nothing."""
    random, saboteur = Random(stage.seed), Saboteur(stage.cluster)
    inputs = [f"{app} {number}" for number in range(stage.size) for app in _APPS]
    faults = list(islice(draw(stage.cluster.processes(), random), max(1, stage.size // RUNS_FOR_EACH_FAULT)))
    async with asyncio.TaskGroup() as group:
        for place, fault in enumerate(faults):
            wave = inputs[len(inputs) * place // len(faults) : len(inputs) * (place + 1) // len(faults)]
            for input in wave:
                group.create_task(work.submit(stage.tenant.client, input, random.uniform(0, 1)))
            await asyncio.sleep(random.uniform(0.3, 1))
            if random.random() < 2 / 3 or not place:
                with suppress(TimeoutError):  # the last fault may have stopped all work, and `no_run_lost` judges that
                    await eventually(work.is_writing, seconds=10)
            group.create_task(saboteur.inflict(fault))
            await asyncio.sleep(random.uniform(0, 2) if fault is not faults[-1] else 0)
    return faults


async def _approve_all(client: AsyncClient) -> None:
    while True:
        await asyncio.gather(*[client.approve(approval.id) async for approval in client.approvals()])
        await asyncio.sleep(0.3)


async def _moving(client: AsyncClient, work: _Workload, *at_rest: str) -> list[str]:
    """From the list, because asking for a run would bring it to a runtime that has lost it."""
    await asyncio.sleep(0.3)
    listed = {run.id: run async for run in client.runs()}
    return [
        f"`{input}` ({id}) is {f'{run.status} at step {run.next_step}' if run else 'not listed'}"
        for id, input in work.acknowledged.items()
        if not ((run := listed.get(id)) and (run.ended or run.status in at_rest))
    ]


async def _resolve_all(client: AsyncClient, work: _Workload) -> list[str]:
    """Does what a person would, who can see the backend's books."""
    for effect in [effect async for effect in client.effects()]:
        with suppress(Conflict):  # its gateway was only paused, and has brought the outcome meanwhile
            if work.arrivals(effect):
                await client.resolve(effect.id, "committed", result=_receipt_for(effect))
            else:
                await client.resolve(effect.id, "retry")
    return await _moving(client, work)


def _was_in_flight(effect: Record, work: _Workload, faults: list[Fault]) -> bool:
    """Only a tool gateway, or the database in which it keeps its journal, can lose the outcome of a write."""
    began = effect.dispatched_at.timestamp()
    ended = max([began, *work.arrivals(effect)]) + _ANSWER_SECONDS
    return any(
        fault.process.startswith(("tool-gateway", "postgres")) and began <= fault.ended and fault.began <= ended
        for fault in faults
    )


def _failures(runs: list[Run], work: _Workload) -> Iterator[str]:
    for run in runs:
        input = work.acknowledged[run.id]
        if not all(_receipt(input, number) in (run.output or "") for number in _WRITES):
            yield f"`{input}` ({run.id}) is {run.status}: {run.error.message if run.error else run.output}"


def _miscounted_effects(runs: list[Run], work: _Workload) -> Iterator[str]:
    done = Counter((e.arguments["run"], e.arguments["number"]) for tool in work.tools for e in tool.effects)
    relied_on = {(work.acknowledged[run.id], number) for run in runs if run.status == "succeeded" for number in _WRITES}
    for input, number in sorted(done.keys() | relied_on):
        if done[input, number] != 1:
            yield f"write {number} of `{input}` took effect {done[input, number]} times"


def _measure(stage: Stage, work: _Workload, faults: list[Fault], doubtful: list[Record]) -> None:
    turns = [(request.input, request.turn) for request in work.model.requests]
    stage.measure("runs", len(work.acknowledged))
    stage.measure("kills", sum(not fault.pause_seconds for fault in faults))
    stage.measure("pauses", sum(bool(fault.pause_seconds) for fault in faults))
    stage.measure("effects", sum(len(tool.effects) for tool in work.tools))
    stage.measure("writes_sent_again_under_their_key", sum(len(t.requests) - len(t.effects) for t in work.tools))
    stage.measure("writes_needing_attention", len(doubtful))
    stage.measure("model_calls_made_again", len(turns) - len(set(turns)))


CHAOS = Drill(
    "CHAOS",
    "Run workflows that write while every process is killed and paused at random",
    _perform,
    {"runtime": 2, "model-gateway": 2, "tool-gateway": 2},
    size=1000,
)
