"""Offers workflows, admits them, and keeps account of every one. It runs in the event loop's time, real or virtual."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, sqrt
from random import Random
from typing import Literal, NamedTuple

from surerun_harness.faults import FaultSpec
from surerun_harness.load.mix import Job
from surerun_harness.load.profile import MOST_WORKFLOWS, LoadProfile, Stage
from surerun_harness.metrics import Sample

Fate = Literal["rejected", "queued", "dropped", "in_flight", "completed", "timed_out", "cancelled"]

_IDLE_SECONDS = 0.25


class Stop(Exception):
    """Raised by a target: this workflow is cancelled, and no other may start. Its text says why."""


class Ended(NamedTuple):
    fate: Literal["completed", "timed_out", "cancelled"]
    sample: Sample
    """Its latency is the critical path."""
    at: float
    """When the result was in hand, before it was judged, on the loop's clock."""


Target = Callable[[Job, int, Sequence[FaultSpec]], Awaitable[Ended]]
"""Plays a job as the workflow of that number, with further faults."""


@dataclass(slots=True)
class Workflow:
    """Times are seconds since the load began."""

    number: int
    job: Job
    stage: Stage
    offered: float
    """When it was due. If the generator was late, that counts as waiting."""
    cpu: float
    """The process's CPU time, when it was offered."""
    fate: Fate = "queued"
    started: float | None = None
    ended: float | None = None
    sample: Sample | None = None
    waiter: asyncio.Event | None = None


def arrivals(profile: LoadProfile) -> Iterator[tuple[float, Stage]]:
    """A process of unit rate, stretched by the level, so that a ramp is as exact as a hold."""
    stages, random = profile.stages(), Random(f"arrivals/{profile.seed}")
    if profile.arrivals == "trace_replay":
        yield from ((at, stages[0]) for at in sorted(profile.trace))
        return
    poisson = profile.arrivals == "poisson"
    due = random.expovariate(1) if poisson else 0.5
    for stage in stages:
        first, last = profile.rate * stage.first_level, profile.rate * stage.last_level
        area, slope = (first + last) / 2 * stage.seconds, (last - first) / stage.seconds
        while due < area:
            yield stage.start + 2 * due / (first + sqrt(max(first * first + 2 * slope * due, 0))), stage
            due += random.expovariate(1) if poisson else 1
        due -= area


class Generator:
    def __init__(self, profile: LoadProfile, draw: Callable[[], Job], target: Target, *, live: bool = False) -> None:
        self.workflows: list[Workflow] = []
        self.stopped = ""
        """Why it ended early, if it did."""
        self.peak_in_flight = self.peak_queued = 0
        self.seconds = 0.0
        self._profile, self._draw, self._target, self._stages = profile, draw, target, profile.stages()
        self._live = profile.live if live else None
        self._queue: deque[Workflow] = deque()
        self._in_flight = self._started = 0
        self._next_start = 0.0
        self._idle = asyncio.Event()

    async def run(self) -> None:
        """What has started is seen through, since each run has a deadline; only a live budget cuts it off."""
        self._time = asyncio.get_running_loop().time
        self._began = self._time()
        longest = self._live.budget.duration if self._live else None
        try:
            async with asyncio.timeout(longest), asyncio.TaskGroup() as self._tasks:
                self._offering = self._tasks.create_task(self._offer_all())
        except TimeoutError:
            self.stopped = "The budget's `duration` is up."
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        self.seconds = self._now()

    def _now(self) -> float:
        return self._time() - self._began

    async def _offer_all(self) -> None:
        if self._profile.workload_model == "open":
            for at, stage in arrivals(self._profile):
                if at > self._now():
                    await asyncio.sleep(at - self._now())
                self._offer(at, stage)
        else:
            most = ceil(self._profile.users * max(stage.last_level for stage in self._stages))
            await asyncio.gather(*map(self._user, range(most)))
        if self._queue:
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), self._profile.timeout)
        self._queue.clear()

    async def _user(self, index: int) -> None:
        random, think = Random(f"user/{self._profile.seed}/{index}"), self._profile.mix.think_time
        for stage in self._stages:
            while (now := self._now()) < stage.end:
                if index >= self._profile.users * stage.level(now):
                    await asyncio.sleep(max(min(_IDLE_SECONDS, stage.end - now), 0.001))
                    continue
                workflow = self._offer(now, stage)
                if workflow.fate in ("queued", "in_flight"):
                    workflow.waiter = asyncio.Event()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(workflow.waiter.wait(), self._stages[-1].end - now)
                pause = random.uniform(0, 2 * think)
                # A user who was turned away, or answered in no time, must not spin: virtual time would stand still.
                turned_away = workflow.started is None or self._now() == now
                await asyncio.sleep(min(max(pause, _IDLE_SECONDS * turned_away), self._stages[-1].end - self._now()))

    def _offer(self, at: float, stage: Stage) -> Workflow:
        profile, workflow = self._profile, Workflow(len(self.workflows), self._draw(), stage, at, time.process_time())
        self.workflows.append(workflow)
        if self._in_flight < profile.max_in_flight:
            self._start(workflow)
        elif profile.overload_policy == "reject" or (
            profile.overload_policy == "queue" and len(self._queue) >= profile.max_queue
        ):
            workflow.fate = "rejected"
        else:
            self._queue.append(workflow)
            if len(self._queue) > profile.max_queue:
                self._end(self._queue.popleft(), "dropped")
            self.peak_queued = max(self.peak_queued, len(self._queue))
        if len(self.workflows) >= MOST_WORKFLOWS and profile.workload_model == "closed":
            self._stop(f"The most that one load can offer is {MOST_WORKFLOWS:,} workflows.")
        return workflow

    def _start(self, workflow: Workflow) -> None:
        self._in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
        self._tasks.create_task(self._play(workflow))

    async def _may_start(self) -> bool:
        if self._live and not self.stopped:
            due = max(self._next_start, self._now())
            self._next_start = due + 1 / self._live.max_rate
            await asyncio.sleep(due - self._now())
            self._started += 1
            if self._started > self._live.budget.workflows:
                self._stop("The budget's `workflows` have all started.")
        return not self.stopped

    async def _play(self, workflow: Workflow) -> None:
        if not await self._may_start():
            return
        faults = workflow.stage.faults
        workflow.fate, workflow.started = "in_flight", self._now()
        try:
            ended = await self._target(
                workflow.job, workflow.number, faults and [faults[workflow.number % len(faults)]]
            )
            workflow.sample = ended.sample
            self._end(workflow, ended.fate, ended.at - self._began)
        except Stop as stop:
            self._stop(str(stop))
        finally:
            if workflow.ended is None:
                self._end(workflow, "cancelled")
        self._in_flight -= 1
        if self._queue:
            self._start(self._queue.popleft())
        if not self._queue:
            self._idle.set()

    def _end(self, workflow: Workflow, fate: Fate, at: float | None = None) -> None:
        workflow.fate, workflow.ended = fate, self._now() if at is None else at
        if workflow.waiter:
            workflow.waiter.set()

    def _stop(self, why: str) -> None:
        self.stopped = self.stopped or why
        self._offering.cancel()
