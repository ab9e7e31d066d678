"""Brings runs and their mail into the runtime, whether the bus or a request has them first."""

import asyncio
import logging

from cachetools import FIFOCache

from surerun_internal.v1.bodies_pb2 import GetBodyRequest, GetBodyResponse
from surerun_internal.v1.runtime_pb2 import Ticket
from surerun_kernel.batching import Flights
from surerun_kernel.errors import NotFound
from surerun_kernel.events.avro import Envelope, codec
from surerun_kernel.mail import WAKING_OPERATIONS, mail_id
from surerun_kernel.rpc.link import Link
from surerun_kernel.topics import RUN_COMMANDS
from surerun_runtime.facts import Mail
from surerun_runtime.state import RunKey
from surerun_runtime.store import Store
from surerun_runtime.worker import Worker

logger = logging.getLogger(__name__)

_BODIES_AT_ONCE = 100


class Intake:
    def __init__(self, worker: Worker, store: Store, control: Link) -> None:
        self._worker = worker
        self._store = store
        self._control = control
        self._recorded: FIFOCache[RunKey, bool] = FIFOCache(20_000)
        self._recording: Flights[RunKey, None] = Flights()

    async def on_commands(self, commands: list[Envelope]) -> None:
        """Returns once the runs are recorded, so an offset is never held for the length of a run."""
        new = [c for c in commands if (c["tenant_id"], c["entity_key"]) not in self._recorded]
        for start in range(0, len(new), _BODIES_AT_ONCE):
            await asyncio.gather(*map(self._on_command, new[start : start + _BODIES_AT_ONCE]))

    async def _on_command(self, command: Envelope) -> None:
        key = RunKey(command["tenant_id"], command["entity_key"])
        try:
            await self._recording.join(key, lambda: self._record(key, command, b""))
        except NotFound:
            logger.warning("run %s is skipped: control no longer has its input", key.run)

    async def on_ticket(self, ticket: Ticket) -> RunKey:
        key = RunKey(ticket.tenant, ticket.run)
        if key not in self._recorded:
            command = codec(RUN_COMMANDS.name).decode(ticket.envelope)
            await self._recording.join(key, lambda: self._record(key, command, ticket.body))
        return key

    async def on_tool_events(self, events: list[Envelope]) -> None:
        """Control posts a person's decision straight away. This is the path that cannot lose it."""
        await asyncio.gather(
            *(
                self.post(
                    RunKey(event["tenant_id"], event["payload"]["run"]),
                    mail_id(event["entity_key"], event["revision"]),
                    Mail(event["operation"], event["payload"]["step"]),
                )
                for event in events
                if event["operation"] in WAKING_OPERATIONS
            )
        )

    async def post(self, key: RunKey, name: str, mail: Mail) -> None:
        await self._store.post(key, name, mail)
        self._worker.notice_mail(key)

    async def _record(self, key: RunKey, command: Envelope, body: bytes) -> None:
        if key in self._recorded:
            return
        if body or not await self._store.snapshot(key):
            await self._worker.record(key, command, body or await self._fetch_body(command))
        self._recorded[key] = True

    async def _fetch_body(self, command: Envelope) -> bytes:
        request = GetBodyRequest(
            tenant=command["tenant_id"],
            topic=RUN_COMMANDS.name,
            entity=command["entity_key"],
            revision=command["revision"],
            body_hash=command["body_hash"],
        )
        return (await self._control.ask(request, GetBodyResponse)).body
