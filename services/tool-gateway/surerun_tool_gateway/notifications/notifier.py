"""Turns run events into deliveries, and makes their attempts: at least once, whatever crashes."""

import asyncio
import logging
import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from surerun_kernel.authority import Authority
from surerun_kernel.errors import NotFound, Unavailable
from surerun_kernel.events.avro import Envelope
from surerun_kernel.patience import persist
from surerun_tool_gateway.notifications import messages
from surerun_tool_gateway.notifications.deliveries import Deliveries
from surerun_tool_gateway.notifications.sender import Attempt

logger = logging.getLogger(__name__)

BACKOFF_SECONDS = (1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400, 28_800, 28_800)
# Attempts in flight at this replica. An endpoint that never answers holds only its own app's share.
MOST_PER_APP, MOST_PER_TENANT, MOST = 4, 32, 512
_CLAIM_SECONDS = 30
_LOOK_SECONDS = 5
"""How soon what another replica left behind is noticed."""


class Notifier:
    def __init__(self, authority: Authority, deliveries: Deliveries, send: Callable[[Any], Awaitable[Attempt]]) -> None:
        self._authority = authority
        self._deliveries = deliveries
        self._send = send
        self._sending: dict[asyncio.Task[None], Any] = {}
        self._changed = asyncio.Event()

    async def on_run_events(self, envelopes: list[Envelope]) -> None:
        events, wanted = messages.occasions(envelopes), []
        apps = {}
        for tenant in {event["tenant_id"] for event in events}:
            with suppress(NotFound):
                apps[tenant] = (await self._authority.tenant(tenant)).apps
        for event in events:
            binding = apps.get(event["tenant_id"], {}).get(event["payload"]["app"])
            if binding and event["occurred_at"] >= binding.notifying_since.get(event["payload"]["status"], math.inf):
                wanted.append(messages.message_of(event))
        if wanted:
            await self._deliveries.add(wanted)
            self._changed.set()

    async def work(self) -> None:
        while True:
            self._changed.clear()
            pause = await persist(self._start_due)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)

    async def drain(self) -> None:
        await asyncio.gather(*self._sending)

    async def _start_due(self) -> float:
        """The seconds until something more may be due."""
        pause: float = _LOOK_SECONDS
        lanes = await self._deliveries.lanes()
        busy = Counter(key for d in self._sending.values() for key in (d.tenant, (d.tenant, d.app)))
        for tenant, app, due_in in lanes:
            room = min(MOST_PER_APP - busy[tenant, app], MOST_PER_TENANT - busy[tenant], MOST - len(self._sending))
            if room <= 0:
                continue  # the end of an attempt wakes the loop
            pause = min(pause, max(due_in, 0.05))
            for delivery in await self._deliveries.claim(tenant, app, room, _CLAIM_SECONDS) if due_in <= 0 else ():
                task = asyncio.create_task(self._attempt(delivery))
                self._sending[task] = delivery
                task.add_done_callback(self._ended)
                busy[tenant] += 1
        return pause

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._sending[task]
        self._changed.set()

    async def _attempt(self, delivery: Any) -> None:
        try:
            attempt = await self._send(delivery)
        except Exception as error:  # only its type is logged, since its message may hold the URL
            logger.error("sending %s raised %s", delivery.id, type(error).__name__)
            attempt = Attempt("The tool gateway met an unexpected error.")
        retry_in = None
        if attempt.error and not attempt.final and delivery.attempts <= len(BACKOFF_SECONDS):
            retry_in = max(BACKOFF_SECONDS[delivery.attempts - 1] * random.uniform(0.8, 1.2), attempt.retry_after)
        elif attempt.error:
            logger.warning("gave up on %s for %s/%s: %s", delivery.id, delivery.tenant, delivery.run, attempt.error)
        with suppress(Unavailable):  # the claim then runs out
            await self._deliveries.settle(delivery, attempt.error, retry_in)
