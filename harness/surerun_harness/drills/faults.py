"""Kills and pauses in an order that a seed decides."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from surerun_harness.clusters.abstract import Cluster
from surerun_kernel.leases import LEASE_SECONDS


@dataclass(slots=True)
class Fault:
    process: str
    pause_seconds: float
    """0 for a kill."""
    began: float = math.inf
    ended: float = math.inf
    """On the wall clock: when the process was resumed, or listened again."""


def draw(processes: Sequence[str], random: Random) -> Iterator[Fault]:
    """Every process is killed once and paused once before any suffers a third time.

    A pause outlasts a lease, and about half of them outlast the 6 s after which a peer hangs up.
    """
    while True:
        pauses = [Fault(name, LEASE_SECONDS + random.uniform(0.5, 6)) for name in processes]
        deck = pauses + [Fault(name, 0) for name in processes]
        random.shuffle(deck)
        yield from deck


class Saboteur:
    """Faults of different processes may overlap. Those of one process take turns."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def inflict(self, fault: Fault) -> None:
        cluster, name = self._cluster, fault.process
        async with self._turns[name]:
            await cluster.started(name)
            fault.began = time.time()
            if fault.pause_seconds:
                try:
                    await cluster.pause(name)
                    await asyncio.sleep(fault.pause_seconds)
                finally:
                    await cluster.resume(name)
            else:
                await cluster.kill(name)
                await cluster.started(name)
            fault.ended = time.time()
