"""Admitting runs. A run is acknowledged only once it and its command are committed."""

import hashlib
import json
import re
from typing import NamedTuple

from cachetools import FIFOCache, LRUCache

from surerun.v1.content_pb2 import Content
from surerun.v1.runs_pb2 import SubmitRunRequest
from surerun_internal.v1.runtime_pb2 import Admission, Ticket
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.definitions.loading import nearest
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.definitions.values import LONGEST_SECONDS, parse_duration
from surerun_kernel.errors import Conflict, Invalid, NotFound, TooLarge
from surerun_kernel.events.chain import Entity, Event, Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.identity import Caller, new_id
from surerun_kernel.topics import RUN_COMMANDS

LARGEST_INPUT = 4 * 1024 * 1024
_LARGEST_TICKET_BODY = 16 * 1024
_IDEMPOTENCY_KEY = re.compile(r"[^\x00-\x1f\x7f]{0,255}")
_RUN_ID = re.compile(r"run_[0-9a-f]{25}")


class _Target(NamedTuple):
    release: str
    manifest: Manifest
    tenant_version: int


class _Issued(NamedTuple):
    ticket: Ticket
    subject: str | None


class Admissions:
    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log
        self._targets: LRUCache[tuple[str, str], _Target] = LRUCache(4096)
        self._tickets: FIFOCache[tuple[str, str], _Issued] = FIFOCache(
            32 * 1024 * 1024, lambda issued: issued.ticket.ByteSize() + 1024
        )

    async def admit(self, request: SubmitRunRequest, caller: Caller) -> tuple[str, bool]:
        """The run's id, and whether this call made it."""
        caller.require_tenant()
        if not _IDEMPOTENCY_KEY.fullmatch(request.idempotency_key):
            raise Invalid("An idempotency key has at most 255 characters and no control characters.")
        seconds, digest = _deadline(request.deadline), _request_hash(request, caller)
        while True:
            target = await self._target(caller.tenant, request.app)
            event = self._command(request, caller, target, seconds)
            run = event.entity.name
            change = {
                "tenant": caller.tenant,
                "run": run,
                "app": request.app,
                "release": target.release,
                "subject": caller.subject,
                "idempotency_key": request.idempotency_key or None,
                "admitted_at": event.envelope["occurred_at"],
                "tenant_version": target.tenant_version,
            }
            lock = f"{caller.tenant} {request.app} {request.idempotency_key}"
            verdict = await self._log.commit(Write(lock, change, (event,), digest if request.idempotency_key else None))
            if verdict == OK:
                self._issue(event, caller.subject)
                return run, True
            if verdict == "duplicate":
                return await self._earlier(request, caller, digest), False
            self._targets.pop((caller.tenant, request.app), None)

    def _command(self, request: SubmitRunRequest, caller: Caller, target: _Target, seconds: float | None) -> Event:
        now = clock.now()
        allowed = min(filter(None, (seconds, target.manifest.app.limits.deadline)), default=None)
        admission = Admission(
            input=request.input,
            key_id=caller.key_id,
            subject=caller.subject,
            groups=caller.groups,
            scopes=sorted(caller.scopes),
            tenant_version=target.tenant_version,
            deadline=now + int(allowed * clock.SECOND) if allowed else 0,
        )
        entity = Entity(RUN_COMMANDS, caller.tenant, new_id("run"), subject=caller.subject)
        payload = {
            "app": request.app,
            "release": target.release,
            "key_id": caller.key_id,
            "deadline": admission.deadline,
        }
        return self._log.sealer.seal(entity, Head(), "run.submitted", now, payload, admission.SerializeToString())

    async def _target(self, tenant: str, app: str) -> _Target:
        if target := self._targets.get((tenant, app)):
            return target
        row = await self._database.first(
            "SELECT r.id, r.manifest, t.version FROM tenants t JOIN active_releases a USING (tenant)"
            " JOIN releases r ON (r.tenant, r.id) = (a.tenant, a.release) WHERE (a.tenant, a.app) = (%s, %s)",
            (tenant, app),
        )
        if row is None:
            if not app:
                raise Invalid("`app` is missing. `surerun apps list` shows the apps.")
            apps = await self._database.fetch("SELECT app FROM active_releases WHERE tenant = %s", (tenant,))
            hint = nearest(app[:100], [row.app for row in apps]) or " Register it with `surerun apply -f FILE`."
            raise NotFound(f"There is no app named `{app[:100]}`.{hint}")
        target = self._targets[tenant, app] = _Target(row.id, Manifest.model_validate_json(row.manifest), row.version)
        return target

    async def _earlier(self, request: SubmitRunRequest, caller: Caller, digest: bytes) -> str:
        row = await self._database.first(
            "SELECT run, request_hash FROM runs WHERE (tenant, app, idempotency_key) = (%s, %s, %s)",
            (caller.tenant, request.app, request.idempotency_key),
        )
        if row.request_hash != digest:
            raise Conflict("This idempotency key was used for another request. Use a new key for a new run.")
        return str(row.run)

    async def ticket(self, caller: Caller, run: str) -> Ticket:
        """Names the run to the runtime, if the caller may read it."""
        caller.require_tenant()
        issued = self._tickets.get((caller.tenant, run))
        if issued is None and _RUN_ID.fullmatch(run):
            entity = Entity(RUN_COMMANDS, caller.tenant, run)
            if event := await self._log.get(entity, 1, largest_body=_LARGEST_TICKET_BODY):
                issued = self._issue(event, event.entity.subject)
        if issued is None or not (issued.subject == caller.subject or caller.has("runs")):
            raise NotFound(f"There is no run `{run[:100]}`. `surerun runs list` shows the runs that this key can read.")
        return issued.ticket

    def _issue(self, event: Event, subject: str | None) -> _Issued:
        tenant, run = event.entity.tenant, event.entity.name
        body = event.body if event.body and len(event.body) <= _LARGEST_TICKET_BODY else b""
        issued = _Issued(Ticket(tenant=tenant, run=run, envelope=event.encoded, body=body), subject)
        self._tickets[tenant, run] = issued
        return issued

    async def repeat_unrecorded(self) -> None:
        """The log is the truth: a command that the bus has lost is published again, at growing intervals."""
        await self._database.fetch(
            """
            WITH due AS (
                UPDATE unrecorded SET repeats = repeats + 1,
                    repeat_at = now() + interval '10 seconds' * 2 ^ least(repeats, 5)
                WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM unrecorded WHERE repeat_at <= now() LIMIT 1000 FOR UPDATE SKIP LOCKED
                ))
                RETURNING tenant, run
            )
            INSERT INTO repeats (topic, key, envelope)
            SELECT e.topic, e.key, e.envelope FROM due, LATERAL (
                SELECT * FROM events WHERE (tenant, entity, topic, revision) = (due.tenant, due.run, %s, 1) LIMIT 1
            ) e
            """,
            (RUN_COMMANDS.name,),
        )


def _deadline(text: str) -> float | None:
    try:
        seconds = parse_duration(text) if text else None
    except ValueError as error:
        raise Invalid(f"`deadline`: {error}.") from None
    if seconds is not None and not 0 < seconds <= LONGEST_SECONDS:
        raise Invalid("`deadline` must be more than zero and at most a year.")
    return seconds


def _request_hash(request: SubmitRunRequest, caller: Caller) -> bytes:
    """The same JSON is the same request, however it is spaced and ordered."""
    parts = [caller.subject, request.deadline, _value_of(request.input)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def _value_of(content: Content) -> object:
    if (size := content.ByteSize()) > LARGEST_INPUT + 8:
        raise TooLarge(
            f"The input has {size / 2**20:.1f} MiB, and the limit is {LARGEST_INPUT // 2**20} MiB."
            " Give the app a tool that reads the data in parts."
        )
    match content.WhichOneof("kind"):
        case "text":
            return content.text
        case "json":
            try:
                return json.loads(content.json, parse_constant=int)
            except (ValueError, RecursionError) as error:
                raise Invalid(f"`input` is not valid JSON: {error}.") from None
    raise Invalid("`input` is missing. Give text or any JSON value.")
