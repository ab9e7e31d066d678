"""The measurements, which are the same for every system, and the checks without which they do not count."""

import asyncio
import os
import statistics
import time
from collections import Counter
from typing import Protocol

from psycopg import AsyncConnection

from benchmarks.mock import Mock
from benchmarks.processes import cpu_seconds
from benchmarks.workload import AT_ONCE, LONG_STEPS, STEPS, Load, Refused, Task

KEEP_UP_SECONDS = 2

_SETTLE_SECONDS = 60
_LONE_SECONDS = 3
_STORED_STEPS = 3000

Figures = dict[str, float]


def percentiles(name: str, seconds: list[float]) -> Figures:
    cuts = statistics.quantiles(seconds, n=20, method="inclusive")
    return {f"{name}_p50_ms": cuts[9] * 1000, f"{name}_p95_ms": cuts[18] * 1000}


class System(Protocol):
    @property
    def database_url(self) -> str: ...

    @property
    def pids(self) -> dict[str, int]: ...

    async def drive(self, load: Load) -> list[float]:
        """Returns the seconds that each run took, having checked its outcome and its number of steps."""

    async def behind(self) -> str | None:
        """Names a consumer that has not yet handled every run that has ended."""

    async def audit(self) -> None:
        """Refuses unless the system's own records agree with the runs so far."""


class Bench:
    def __init__(self, system: System, mock: Mock) -> None:
        self._system = system
        self._mock = mock

    async def warm_up(self, task: Task, seconds: float) -> None:
        await self._drive(Load(task, AT_ONCE, seconds))
        await self._catch_up(_SETTLE_SECONDS)

    async def throughput(self, task: Task, seconds: float) -> Figures:
        """The time runs until the last run has ended, and the CPU time until the consumers have caught up."""
        pids = {**self._system.pids, "mock": self._mock.pid, "client": os.getpid()}
        before, began = cpu_seconds(pids), time.perf_counter()
        steps = len(await self._drive(Load(task, AT_ONCE, seconds))) * task.steps
        elapsed = time.perf_counter() - began
        lag = await self._catch_up(KEEP_UP_SECONDS)
        cpu = {f"cpu_ms.{name}": (after - before[name]) * 1000 / steps for name, after in cpu_seconds(pids).items()}
        await self._system.audit()
        return {"steps_per_s": steps / elapsed, "cpu_ms": sum(cpu.values()), **cpu, "catch_up_s": lag}

    async def lone_run(self, task: Task, seconds: float) -> Figures:
        durations = await self._drive(Load(task, 1, min(seconds, _LONE_SECONDS), runs=3))
        return {"lone_p50_ms": statistics.median(durations) * 1000}

    async def storage(self, task: Task) -> Figures:
        """Rewrites every table, which changes the planner's statistics, so nothing may be timed after it."""
        figures, before = {}, await self._stored_bytes()
        for steps in (STEPS, LONG_STEPS):
            lanes = min(AT_ONCE, _STORED_STEPS // steps)
            load = Load(task._replace(steps=steps), lanes, runs=_STORED_STEPS // steps // lanes)
            runs = len(await self._drive(load))
            after = await self._stored_bytes()
            figures[f"bytes_per_step.{steps}"], before = (after - before) / (runs * steps), after
        return figures

    async def _drive(self, load: Load) -> list[float]:
        before = await self._mock.calls()
        durations = await self._system.drive(load)
        counted = await self._mock.calls() - before
        expected = Counter({name: calls * len(durations) for name, calls in load.task.calls().items()})
        if counted != expected:
            raise Refused(f"The mock counted the calls {dict(counted)}, but the runs account for {dict(expected)}.")
        return durations

    async def _catch_up(self, patience: float) -> float:
        began = time.perf_counter()
        while consumer := await self._system.behind():
            if time.perf_counter() - began > patience:
                raise Refused(f"The {consumer} had not caught up {patience} s after the load ended.")
            await asyncio.sleep(0.1)
        return time.perf_counter() - began

    async def _stored_bytes(self) -> int:
        """Live rows with their indexes. Dead rows and the write-ahead log pass, so they are left out."""
        await self._catch_up(_SETTLE_SECONDS)
        async with await AsyncConnection.connect(self._system.database_url, autocommit=True) as admin:
            tables = await admin.execute("SELECT string_agg(relid::regclass::text, ',') FROM pg_stat_user_tables")
            await admin.execute(f"VACUUM FULL {(await tables.fetchall())[0][0]}".encode())
            sizes = await admin.execute("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables")
            return int((await sizes.fetchall())[0][0])
