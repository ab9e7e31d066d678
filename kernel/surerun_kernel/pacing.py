"""Keeps one tenant's flood from slowing the others down.

Under load, work waits in queues that no tenant owns: the CPU's, the streams' and the database's. The time that a commit
takes shows how long they are. While it is long enough to matter to a tenant with little under way, the tenants with
much under way are held to a rate, which falls fast while the delay lasts and rises slowly once it is gone. A tenant
that is alone, or among equals, is never held back.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

Result = TypeVar("Result")

_WINDOW_SECONDS = 0.1
_PRESENT_SECONDS = 10
"""How long after its last call a tenant is still protected."""
_FLOOD = 8
_FLOOD_FACTOR = 4
"""A flood is at least `_FLOOD` calls at once, and this many times as many as some other tenant has."""
_SLOWEST_RATE = 25.0
_TOLERATED_SHARE = 0.1
"""A delay matters to a tenant once it is this much of what the tenant's calls take anyway."""


@dataclass(slots=True)
class _Tenant:
    at_once: int = 0
    peak: float = 0
    started: int = 0
    seen_at: float = 0
    call_seconds: float = 0
    rate: float = math.inf
    next_start: float = 0
    held: deque[asyncio.Future[None]] = field(default_factory=deque)


class Pacer:
    def __init__(self, tolerated_seconds: float = 0, clock: Callable[[], float] = time.monotonic) -> None:
        self._tolerated = tolerated_seconds
        self._clock = clock
        self._tenants: dict[str, _Tenant] = {}
        self._commits: list[float] = []
        self._unloaded = math.inf
        self._window_began = 0.0

    def observe(self, commit_seconds: float) -> None:
        self._commits.append(commit_seconds)
        now = self._clock()
        if now - self._window_began >= _WINDOW_SECONDS:
            self._adjust(now)

    async def paced(self, name: str, call: Callable[[], Awaitable[Result]]) -> Result:
        tenant = self._tenants.get(name) or self._tenants.setdefault(name, _Tenant())
        tenant.at_once += 1
        tenant.peak = max(tenant.peak, tenant.at_once)
        try:
            if tenant.held or tenant.rate < math.inf:
                await self._hold(tenant)
            tenant.started += 1
            began = self._clock()
            result = await call()
            seconds = self._clock() - began
            tenant.call_seconds += (seconds - tenant.call_seconds) * (0.2 if tenant.call_seconds else 1)
            return result
        finally:
            tenant.at_once -= 1
            tenant.seen_at = self._clock()

    def _hold(self, tenant: _Tenant) -> asyncio.Future[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        tenant.held.append(turn)
        if len(tenant.held) == 1:
            self._release(tenant)
        return turn

    def _release(self, tenant: _Tenant) -> None:
        now = self._clock()
        tenant.next_start = max(tenant.next_start, now - 0.005)
        while tenant.held and tenant.next_start <= now:
            if not (turn := tenant.held.popleft()).done():
                turn.set_result(None)
                tenant.next_start += 1 / tenant.rate
        if tenant.held:
            asyncio.get_running_loop().call_later(max(tenant.next_start - now, 0.001), self._release, tenant)

    def _adjust(self, now: float) -> None:
        commits, self._commits = self._commits, []
        elapsed, self._window_began = now - self._window_began, now
        # The best of late, which drifts up so that a disk that has become slower is not taken for a flood.
        self._unloaded = min(self._unloaded * 1.002, *commits)
        delay = sum(commits) / len(commits) - 2 * self._unloaded
        self._tenants = {n: t for n, t in self._tenants.items() if t.at_once or now - t.seen_at < _PRESENT_SECONDS}
        tenants = self._tenants.values()
        lightest = min((tenant.peak for tenant in tenants), default=0)
        flood = max(_FLOOD, _FLOOD_FACTOR * lightest)
        calls = [tenant.call_seconds for tenant in tenants if tenant.peak < flood]
        hurts = bool(calls) and delay > max(self._tolerated, _TOLERATED_SHARE * min(calls))
        for tenant in tenants:
            if tenant.peak < flood or not calls:
                tenant.rate = math.inf
            elif hurts:
                tenant.rate = max(0.6 * min(tenant.rate, tenant.started / elapsed), _SLOWEST_RATE)
            else:
                tenant.rate *= 1.05
            tenant.started, tenant.peak = 0, max(tenant.at_once, tenant.peak * 0.9)
