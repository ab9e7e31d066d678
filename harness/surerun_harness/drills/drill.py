"""What a drill is, what it is given, and what it leaves behind."""

import asyncio
import os
import platform
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from surerun_harness.clusters.abstract import Cluster
from surerun_harness.scripted import Backends
from surerun_harness.tenants import Tenant, new_tenant

_MOST_VIOLATIONS = 10


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    claim: str
    held: bool
    violations: list[str]
    """The first few."""


@dataclass(slots=True)
class Result:
    drill: str
    title: str
    profile: str
    seed: int | None = None
    size: int | None = None
    started_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: float = 0
    checks: list[Check] = field(default_factory=list)
    measurements: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[Any]] = field(default_factory=dict)
    """What the measurements were made from."""
    error: str | None = None
    """Why the drill did not get to its end."""

    @property
    def violated(self) -> dict[str, list[str]]:
        return {check.name: check.violations for check in self.checks if not check.held}

    @property
    def passed(self) -> bool:
        return bool(self.checks) and not self.violated and self.error is None

    def to_json(self) -> dict[str, Any]:
        machine = {"system": platform.platform(), "cores": os.cpu_count()}
        return {"passed": self.passed, **asdict(self), "version": version("surerun"), "machine": machine}


@dataclass(frozen=True, slots=True)
class Stage:
    cluster: Cluster
    tenant: Tenant
    """New, and the drill's alone."""
    backends: Backends
    result: Result
    seed: int = 0
    size: int = 0

    def check(self, name: str, claim: str, violations: Iterable[str]) -> None:
        """Records that `claim` held, unless there are `violations`. The drill goes on either way."""
        found = list(violations)
        self.result.checks.append(Check(name, claim, not found, found[:_MOST_VIOLATIONS]))

    def measure(self, name: str, value: float) -> None:
        self.result.measurements[name] = round(value, 3)


@dataclass(frozen=True, slots=True)
class Drill:
    id: str
    title: str
    perform: Callable[[Stage], Awaitable[None]]
    scale: Mapping[str, int] = field(default_factory=dict)
    """The replicas that it needs, by service."""
    size: int = 0
    """The default, in a drill that takes a size and a seed."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The operator's environment variables that it needs."""
    prepare: Callable[[], object] | None = None
    """Fetches what it needs. A drill that has this runs in a network of its own, where the machine allows one."""
    plot: Callable[[Result, Path], None] | None = None
    longest_seconds: float = 280

    async def run(self, cluster: Cluster, *, seed: int = 0, size: int | None = None) -> Result:
        """A drill that breaks off has failed, and its result says why."""
        result, began, size = Result(self.id, self.title, cluster.profile), time.monotonic(), size or self.size
        if self.size:
            result.seed, result.size = seed, size
        try:
            with Backends() as backends:
                async with asyncio.timeout(self.longest_seconds + size), new_tenant(cluster) as tenant:
                    await self.perform(Stage(cluster, tenant, backends, result, seed, size))
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            result.error = f"{type(error).__name__}: {error}"
        result.seconds = round(time.monotonic() - began, 1)
        return result
