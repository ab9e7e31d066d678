"""What the drill does, in order."""

import asyncio
import os
import random
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec

import psutil

from surerun_harness.drills.drill import Drill, Stage
from surerun_harness.drills.serving import report
from surerun_harness.drills.serving.callers import PRICE, REFUSED, Callers, account
from surerun_harness.drills.serving.replicas import Replicas, drained_in_a_call, is_alive
from surerun_harness.scripted import definitions
from surerun_harness.waiting import eventually, lasting
from surerun_kernel.errors import Invalid

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUEUE = 4
_BURST = 8
_LULL = 3
"""The next burst comes when this many requests are left, which is enough to keep two replicas."""
_SENTENCES = (0, 2, 16, 1, 48, 6)
_PATIENCE_SECONDS = 180
_DRAIN_TRIES = 3
_THINGS = ("lamp", "kettle", "bridge", "garden", "ticket", "window", "ladder", "violin")


class _Script:
    def __init__(self, stage: Stage, callers: Callers, replicas: Replicas) -> None:
        self._stage, self._callers, self._replicas = stage, callers, replicas
        self._random = random.Random(16)
        self.marks: dict[str, float] = {}

    async def one_at_a_time(self) -> None:
        self._callers.phase = "single"
        for _ in range(2 * len(_SENTENCES)):
            await self._send()

    async def scale_up(self) -> None:
        self._callers.phase = "burst"
        began = self.marks["bursts begin"] = self._callers.now()
        both = await self._burst_until(lambda: self._replicas.latest.running == len(self._replicas.latest.busy) == 2)
        self._stage.measure("scale_up_seconds", self._callers.now() - began)
        self._stage.check("scaled_up", "Under load, a second replica came and served", _unless(both, "it did not"))
        enough = len(self._callers.requests) + 3 * _BURST
        await self._burst_until(lambda: len(self._callers.requests) >= enough)

    async def kill(self) -> None:
        def both_answering() -> bool:
            return sum(bool(request.arrivals) for request in self._callers.in_flight) == 2

        await self._burst_until(lambda: both_answering() and len(self._callers.in_flight) > _LULL)
        before = self._replicas.latest.engines
        engine = psutil.Process(before[-1])
        replica = engine.parent()
        assert replica is not None
        began = self.marks["replica killed"] = self._callers.now()
        replica.kill()

        async def orphans() -> list[str]:
            return _unless(not is_alive(engine), f"engine {engine.pid} lives on")

        self._stage.check("no_orphan", "The killed replica's engine died with it", await lasting(orphans, seconds=5))
        now = self._replicas
        back = await self._burst_until(lambda: now.latest.running == 2 and bool({*now.latest.busy} - {*before}))
        self._stage.measure("recovery_seconds", self._callers.now() - began)
        self._stage.check("recovered", "A new replica took its place and served", _unless(back, "none did"))

    async def drain(self) -> None:
        """Two callers with long answers keep both replicas busy, and need only one. It may still be between calls."""
        replicas = self._replicas
        for _ in range(_DRAIN_TRIES):
            self._callers.phase = "burst"
            await self._burst_until(lambda: replicas.latest.running == 2)
            self._callers.phase, first = "drain", len(replicas.samples)
            await self._until(lambda: len(replicas.latest.engines) == 1, self._keep_two_busy)
            if drained := drained_in_a_call(samples := replicas.samples[first:]):
                self.marks["replica draining"] = next(sample.at for sample in samples if sample.stopping)
                break
        claim = "When the load fell, a replica finished its call and stopped"
        self._stage.check("drained", claim, _unless(drained, "none was seen to"))

    async def _burst_until(self, done: Callable[[], bool]) -> bool:
        def burst() -> None:
            for _ in range(_BURST if len(self._callers.in_flight) <= _LULL else 0):
                self._send()

        return await self._until(done, burst)

    def _keep_two_busy(self) -> None:
        if len(self._callers.in_flight) < 2:
            self._callers.send("long", "Write a long story about a lighthouse keeper and her ten cats.")

    async def _until(self, done: Callable[[], bool], load: Callable[[], None]) -> bool:
        deadline = self._callers.now() + _PATIENCE_SECONDS
        while not (reached := done()) and self._callers.now() < deadline:
            load()
            await asyncio.sleep(0.02)
        return reached

    def _send(self) -> asyncio.Task[None]:
        """No two prompts begin alike, so that the engine's cache spares it nothing."""
        number, pick = len(self._callers.requests), self._random.choice
        notes = [f"The {pick(_THINGS)} is by the {pick(_THINGS)}." for _ in range(_SENTENCES[number % len(_SENTENCES)])]
        return self._callers.send("short", f"Note {number}. {' '.join(notes)} Tell a story about a {pick(_THINGS)}.")


async def _perform(stage: Stage) -> None:
    model = {"kind": "Model", "name": "tiny", "provider": "local", "model": MODEL, "price": PRICE}
    app = {"kind": "App", "model": "tiny", "prompt": "You tell stories."}
    apps = [
        app | {"name": name, "limits": {"attempts": 1, "max_output_tokens": tokens}}
        for name, tokens in (("short", 24), ("long", 256))
    ]
    await stage.tenant.client.apply(definitions(model | {"parameters": {"temperature": 0}}, *apps))
    async with asyncio.TaskGroup() as group:
        callers = Callers(stage.tenant.client, group)
        await callers.send("short", "Hello.")
        if not callers.requests[0].answered:
            raise RuntimeError(callers.requests[0].message)
        replicas = Replicas(stage.cluster, callers.now)
        watching = group.create_task(replicas.watch())
        script = _Script(stage, callers, replicas)
        for act in (script.one_at_a_time, script.scale_up, script.kill, script.drain):
            await act()
        await eventually(lambda: not callers.in_flight, "every request to end", seconds=_PATIENCE_SECONDS)
        watching.cancel()

    refused = any(request.error == REFUSED for request in callers.requests)
    stage.check("bounded_queue", "A full queue refused requests", _unless(refused, "none was refused"))
    await account(stage, callers.requests, script.marks["replica killed"])
    report.measure(stage, callers.requests)
    stage.result.series.update(
        requests=list(map(asdict, callers.requests)),
        replicas=list(map(asdict, replicas.samples)),
        marks=list(script.marks.items()),
    )


def _unless(held: bool, violation: str) -> list[str]:
    return [] if held else [violation]


def _fetch_the_model() -> None:
    from surerun_model_gateway.providers.local import prepare, settings  # `surerun` starts without them

    if not find_spec("ray"):
        raise Invalid(f"{settings.RAY_MISSING}.")
    prepare(MODEL)


P16 = Drill(
    "P16",
    "Send bursts to a real model under Ray Serve, and kill and drain its replicas",
    _perform,
    settings={
        "SURERUN_LOCAL_SERVING": "ray",
        "SURERUN_LOCAL_QUEUE": str(_QUEUE),
        "SURERUN_LOCAL_SCALE_DOWN_SECONDS": "8",
        "SURERUN_LOCAL_CPUS": str(min(max((os.cpu_count() or 1) // 2, 1), 4)),
        "SURERUN_LOG_LEVEL": "info",
    },
    prepare=_fetch_the_model,
    plot=report.plot,
    longest_seconds=1500,
)
