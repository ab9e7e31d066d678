"""Owns runs: records new ones, claims those that are due, and drives each until it ends or waits."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from surerun_internal.v1.runtime_pb2 import Admission
from surerun_kernel.clock import SECOND
from surerun_kernel.errors import Fenced, Unavailable
from surerun_kernel.events.avro import Envelope
from surerun_kernel.events.chain import Head
from surerun_kernel.patience import cancel_all, persist
from surerun_runtime import facts
from surerun_runtime.execution import Execution
from surerun_runtime.facts import Fact
from surerun_runtime.ports import World
from surerun_runtime.state import RunKey, RunState
from surerun_runtime.store import SqlJournal, Store
from surerun_runtime.waiters import Waiters

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.4
_IDLE_TICK_SECONDS = 0.8
_LARGEST_CLAIM = 200
_CRASH_PAUSE_SECONDS = 5


@dataclass(slots=True)
class Owned:
    journal: SqlJournal
    execution: Execution | None = None
    """None while the log is being replayed."""
    task: asyncio.Task[None] | None = None
    has_mail: bool = False


class Worker:
    def __init__(self, store: Store, world: World, capacity: int, default_quota: int) -> None:
        self.owned: dict[RunKey, Owned] = {}
        self.changes = Waiters()
        """Notified of each commit and live token."""
        self.releases = Waiters()
        """Notified when the worker lets go of a run."""
        self._store = store
        self._world = world
        self._capacity = capacity
        self._due = asyncio.Event()
        self._default_quota = default_quota
        self._busy: Counter[str] = Counter()
        self._backlog: set[str] = set()
        """The tenants that have runs due which could not be claimed."""
        self._mail_due = 0.0
        self._strays: float | None = None
        """Set when the database may list runs as ours that nothing here drives: how long to rest them."""

    async def record(self, key: RunKey, command: Envelope, admission: bytes) -> None:
        """Makes the run durable here, unless it already is. With room to spare, the same commit claims it."""
        state = RunState(*key, command["payload"]["app"], command["payload"]["release"])
        claiming = await self._may_start(key.tenant, Admission.FromString(admission))
        journal = SqlJournal(self._store, key, int(claiming), Head())
        execution = Execution(state, journal, self._world, lambda: self.changes.notify(key))
        execution.record(Fact(facts.QUEUED, admission, started_at=command["occurred_at"]))
        if claiming:
            execution.claim()
            execution.has_mail = not state.joined
        try:
            await persist(journal.commit)
        except Fenced:
            return
        if claiming:
            self._own(key, Owned(journal, execution))
        else:
            self.nudge()

    async def _may_start(self, tenant: str, admission: Admission) -> bool:
        """A fork has its source to read first, and only a claim can count a quota across replicas."""
        if admission.HasField("fork") or tenant in self._backlog or len(self.owned) >= self._capacity:
            return False
        try:
            view = await self._world.authority.tenant(tenant)
        except Unavailable:
            return False
        return not view.max_concurrent_runs and self._busy[tenant] < self._default_quota

    def nudge(self) -> None:
        """A run may have become due."""
        self._due.set()

    def notice_mail(self, key: RunKey) -> None:
        if (owned := self.owned.get(key)) is None:
            self.nudge()
        elif owned.execution:
            owned.execution.notice_mail()
        else:
            owned.has_mail = True

    async def work(self) -> None:
        while True:
            self._due.clear()
            with suppress(Unavailable):
                await self._tick()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _TICK_SECONDS if self.owned else _IDLE_TICK_SECONDS)

    async def _tick(self) -> None:
        if self._strays is not None:
            await self._store.release_all_but(self.owned, self._strays)
            self._strays = None
        tenants = await self._store.tenants_due()
        self._backlog = await self._claim(tenants) if tenants else set()
        if self.owned and time.monotonic() >= self._mail_due:
            self._mail_due = time.monotonic() + _TICK_SECONDS / 2
            for key in await self._store.with_mail():
                self.notice_mail(key)

    async def _claim(self, tenants: list[str]) -> set[str]:
        """Returns the tenants that may still have runs due."""
        views = await asyncio.gather(*map(self._world.authority.tenant, tenants))
        quotas = {t: view.max_concurrent_runs or self._default_quota for t, view in zip(tenants, views, strict=True)}
        wanted = max(0, min(self._capacity - len(self.owned), _LARGEST_CLAIM))
        try:
            claims = await self._store.claim(wanted, quotas)
        except Unavailable:
            self._strays = 0  # the claim may have committed
            raise
        for claim in claims:
            self._take(claim)
        if len(claims) == _LARGEST_CLAIM:
            self.nudge()
        if len(claims) == wanted:
            return set(tenants)
        return {
            t for t, view in zip(tenants, views, strict=True) if view.max_concurrent_runs or self._busy[t] >= quotas[t]
        }

    def _take(self, claim: Any) -> None:
        key = RunKey(claim.tenant, claim.run)
        journal = SqlJournal(self._store, key, claim.epoch, Head(claim.revision, claim.head), claim.mail_read)
        self._own(key, Owned(journal, has_mail=claim.mail > claim.mail_read))

    def _own(self, key: RunKey, owned: Owned) -> None:
        if former := self.owned.get(key):
            if former.journal.epoch > owned.journal.epoch:
                return
            if former.task:
                former.task.cancel()
        else:
            self._busy[key.tenant] += 1
        self.owned[key] = owned
        owned.task = asyncio.create_task(self._drive(key, owned))

    async def _drive(self, key: RunKey, owned: Owned) -> None:
        try:
            if owned.execution is None:
                state = await persist(lambda: self._store.resume(key))
                owned.execution = Execution(state, owned.journal, self._world, lambda: self.changes.notify(key))
                owned.execution.claim()
                if owned.has_mail:
                    owned.execution.notice_mail()
            if not self._capacity:
                owned.execution.drain()
            await owned.execution.drive()
            self._after_release(owned.execution, owned.journal)
        except Fenced:
            logger.info("run %s was taken over from epoch %d", key.run, owned.journal.epoch)
            self._strays = self._strays or 0
        except Exception:
            logger.exception("run %s crashed its worker, and will be claimed again", key.run)
            self._strays = _CRASH_PAUSE_SECONDS
        finally:
            if self.owned.get(key) is owned:
                del self.owned[key]
                self._busy[key.tenant] -= 1
                self.releases.notify(key)
                self.changes.notify(key)
            if self._backlog:
                self.nudge()

    def _after_release(self, execution: Execution, journal: SqlJournal) -> None:
        """The tick would find this run when it is due, or its thread's next turn, but up to a tick late."""
        if execution.has_mail or execution.state.admission.HasField("turn"):
            self.nudge()
        retry_at = journal.last.envelope["payload"]["retry_at"] if journal.last else 0
        if retry_at and (seconds := (retry_at - self._world.clock()) / SECOND) < 10:
            asyncio.get_running_loop().call_later(seconds + 0.002, self.nudge)

    def start_draining(self) -> None:
        """Lets each run finish the calls it has under way, and hands it over."""
        self._capacity = 0
        for owned in self.owned.values():
            if owned.execution:
                owned.execution.drain()

    async def drained(self) -> None:
        while tasks := [owned.task for owned in self.owned.values() if owned.task]:
            await asyncio.wait(tasks)

    async def stop(self) -> None:
        """Hands back the runs that have not drained, so that another worker need not wait for the lease to lapse."""
        await cancel_all(owned.task for owned in self.owned.values() if owned.task)
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._store.release_all_but(()), 1)
