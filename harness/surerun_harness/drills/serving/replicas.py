"""The replicas over time: their engines as the system shows them, beside what the gateway's log says of them."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from surerun_harness.clusters.abstract import Cluster

_CENSUS = re.compile(r'"replicas of [^:"]+: ([^"]*)"')
_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Sample:
    at: float
    running: int
    stopping: int
    engines: list[int]
    busy: list[int]
    """The engines that have a call open."""


class Replicas:
    def __init__(self, cluster: Cluster, now: Callable[[], float]) -> None:
        from surerun_model_gateway.providers.local.serving.lease import Installation  # `surerun` starts without it

        self._cluster = cluster
        self._now = now
        folder = str(Installation(cluster.connection.service_token).folder)
        [self._host] = [each for each in psutil.process_iter(["cmdline"]) if folder in (each.info["cmdline"] or ())]
        self.samples = [self.sample()]

    @property
    def latest(self) -> Sample:
        return self.samples[-1]

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self.samples.append(await asyncio.to_thread(self.sample))

    def sample(self) -> Sample:
        census = _CENSUS.findall(self._cluster.log("model-gateway"))[-1:]
        states = {state: int(count) for count, state in re.findall(r"(\d+) (\w+)", "".join(census))}
        engines, busy = [], []
        for process in self._host.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name() == "llama-server" and is_alive(process):
                    engines.append(process.pid)
                    if any(each.status == psutil.CONN_ESTABLISHED for each in process.net_connections("tcp4")):
                        busy.append(process.pid)
        return Sample(self._now(), states.get("running", 0), states.get("stopping", 0), engines, busy)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def drained_in_a_call(samples: list[Sample]) -> bool:
    """Whether an engine that is now gone went on with a call after it was told to stop."""
    return any(sample.stopping and set(sample.busy) - set(samples[-1].engines) for sample in samples)
