"""Who may read a run, and the ticket that names it to the runtime."""

import re
from typing import Any, NamedTuple

from cachetools import FIFOCache

from surerun_internal.v1.runtime_pb2 import Admission, Ticket
from surerun_kernel.database import Database
from surerun_kernel.errors import NotFound
from surerun_kernel.events.chain import Entity, Event
from surerun_kernel.events.log import EventLog
from surerun_kernel.identity import Caller
from surerun_kernel.topics import RUN_COMMANDS

_LARGEST_BODY = 16 * 1024
_CACHE_BYTES = 32 * 1024 * 1024
_RUN_ID = re.compile(r"run_[0-9a-f]{25}")


class Issued(NamedTuple):
    ticket: Ticket
    release: str
    subject: str
    actor: str
    thread: str
    forked_from: str


class Tickets:
    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log
        self._recent: FIFOCache[tuple[str, str], Issued] = FIFOCache(_CACHE_BYTES, lambda i: i.ticket.ByteSize() + 1024)

    def issue(self, command: Event, admission: Admission) -> None:
        """A run is nearly always asked for right after it is admitted."""
        identity, fork = admission.identity, admission.fork.run
        self._keep(command, identity.subject, identity.actor, "" if fork else admission.turn.thread, fork)

    async def of(self, caller: Caller, run: str, *, scope: str = "runs") -> Issued:
        """A run that the caller may not read is one that does not exist. `scope` also reaches other subjects' runs."""
        caller.require_tenant()
        issued = self._recent.get((caller.tenant, run))
        if issued is None and _RUN_ID.fullmatch(run):
            issued = await self._load(caller.tenant, run)
        if issued is None or not (
            caller.subject in (issued.subject, issued.actor) or caller.has("runs") or caller.has(scope)
        ):
            raise NotFound(f"There is no run `{run[:100]}`. `surerun runs list` shows the runs that this key can read.")
        return issued

    async def _load(self, tenant: str, run: str) -> Issued | None:
        row: Any = await self._database.first("SELECT * FROM runs WHERE (tenant, run) = (%s, %s)", (tenant, run))
        if row is None:
            return None
        (command,) = await self._log.read(Entity(RUN_COMMANDS, tenant, run), limit=1, largest_body=_LARGEST_BODY)
        return self._keep(command, row.subject, row.actor, row.thread or "", row.forked_from or "")

    def _keep(self, command: Event, *about: str) -> Issued:
        tenant, run = command.entity.tenant, command.entity.name
        body = command.body if command.body and len(command.body) <= _LARGEST_BODY else b""
        ticket = Ticket(tenant=tenant, run=run, envelope=command.encoded, body=body)
        issued = self._recent[tenant, run] = Issued(ticket, command.envelope["payload"]["release"], *about)
        return issued
