"""Admitting runs. A run is acknowledged only once it and its command are committed."""

import asyncio
import hashlib
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import orjson
from cachetools import LRUCache

from surerun.v1.runs_pb2 import ForkRunRequest, Principal, Run, SubmitRunRequest
from surerun_control import submissions
from surerun_control.manifests import Manifests
from surerun_control.tickets import Tickets
from surerun_internal.v1.runtime_pb2 import Admission, Fork, Turn
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.definitions.loading import nearest
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.errors import Conflict, Invalid, NotFound
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.identity import Caller, new_id
from surerun_kernel.pacing import Pacer
from surerun_kernel.statuses import ENDED, STATUS_NAMES
from surerun_kernel.topics import RUN_COMMANDS

_TOLERATED_DELAY_SECONDS = 0.003


class Admitted(NamedTuple):
    run: str
    new: bool
    """False when the idempotency key had been used for the same request."""


class _Active(NamedTuple):
    release: str
    tenant_version: int


@dataclass(slots=True)
class _Application:
    """A request that has been checked, less what depends on the moment at which it commits."""

    tenant: str
    app: str
    admission: Admission
    idempotency_key: str
    digest: bytes
    input: object
    seconds: float | None = None
    release: str = ""
    """Empty for the active one."""


class Admissions:
    def __init__(self, database: Database, log: EventLog, manifests: Manifests, tickets: Tickets) -> None:
        self._database = database
        self._log = log
        self._manifests = manifests
        self._tickets = tickets
        self._pacer = Pacer(_TOLERATED_DELAY_SECONDS)
        log.on_commit = self._pacer.observe
        self._active: LRUCache[tuple[str, str], _Active] = LRUCache(4096)
        self._threads: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def submit(self, request: SubmitRunRequest, caller: Caller) -> Admitted:
        caller.require_tenant()
        principal = request.on_behalf_of if request.HasField("on_behalf_of") else None
        identity, value = submissions.identity_of(caller, principal), submissions.value_of(request.input)
        admission = Admission(input=request.input, key_id=caller.key_id, identity=identity)
        if thread := submissions.label("`thread`", request.thread):
            name = orjson.dumps([request.app, identity.subject, thread])
            admission.turn.CopyFrom(Turn(thread=thread, thread_key=hashlib.sha256(name).hexdigest()[:32]))
        key = submissions.label("An idempotency key", request.idempotency_key)
        digest = submissions.digest(caller, principal, request.deadline, thread, value) if key else b""
        seconds = submissions.seconds(request.deadline)
        application = _Application(caller.tenant, request.app, admission, key, digest, value, seconds)
        if not thread:
            return await self._admit(application)
        # Only one of the submits that ask for a turn's number together gets it, so here they take turns.
        async with self._threads.setdefault((caller.tenant, admission.turn.thread_key), asyncio.Lock()):
            return await self._admit(application)

    async def fork(self, request: ForkRunRequest, source: Run, caller: Caller) -> Admitted:
        """The fork acts for the source's subject, with the rights of the key that asks for it."""
        if STATUS_NAMES[source.status] not in ENDED:
            raise Conflict("Only a run that has ended can be forked, since it could still write. Wait, or cancel it.")
        if request.step > source.next_step:
            raise Invalid(f"`step` is at most {source.next_step} for this run. `surerun runs trace` shows its steps.")
        if (release := request.release or source.release) != source.release:
            caller.require("apply")
        (command,) = await self._log.read(Entity(RUN_COMMANDS, caller.tenant, source.id), limit=1)
        if command.body is None:
            raise Conflict("This run's input has been erased, so it cannot be forked.")
        admission = Admission.FromString(command.body)
        was = admission.identity
        principal = Principal(subject=was.subject, groups=was.groups, attributes=submissions.content(was.attributes))
        own = was.subject == was.actor == caller.subject and not was.attributes
        admission.identity.CopyFrom(submissions.identity_of(caller, None if own else principal))
        admission.key_id = caller.key_id
        admission.fork.CopyFrom(Fork(run=source.id, step=request.step or 1))
        key = submissions.label("An idempotency key", request.idempotency_key)
        digest = submissions.digest(caller, None, source.id, admission.fork.step, release)
        value = submissions.value_of(admission.input)
        return await self._admit(_Application(caller.tenant, source.app, admission, key, digest, value, None, release))

    async def _admit(self, application: _Application) -> Admitted:
        tenant, app = application.tenant, application.app
        while True:
            cached = (tenant, app) in self._active
            active = await self._active_release(tenant, app)
            release = application.release or active.release
            manifest = await self._manifests.get(tenant, release)
            if manifest.app.name != app:
                raise Invalid(f"Release {release} is not one of the app `{app}`.")
            if problem := submissions.misfit(manifest, application.input):
                if self._active.pop((tenant, app), None) and cached:
                    continue
                if earlier := await self._earlier(application):
                    return earlier
                raise Invalid(problem)
            write = await self._write(application, release, manifest, active.tenant_version)
            verdict = await self._pacer.paced(tenant, partial(self._log.commit, write))
            if verdict == OK:
                self._tickets.issue(write.events[0], application.admission)
                return Admitted(write.change["run"], new=True)
            if verdict == "duplicate" and (earlier := await self._earlier(application)):
                return earlier
            self._active.pop((tenant, app), None)

    async def _write(self, application: _Application, release: str, manifest: Manifest, tenant_version: int) -> Write:
        tenant, admission, key = application.tenant, application.admission, application.idempotency_key
        joins_thread = admission.HasField("turn") and not admission.HasField("fork")
        if joins_thread:
            admission.turn.number = await self._next_turn(tenant, admission.turn.thread_key)
        now, run = clock.now(), new_id("run")
        allowed = min(filter(None, (application.seconds, manifest.app.limits.deadline)), default=None)
        admission.tenant_version, admission.deadline = (
            tenant_version,
            now + int(allowed * clock.SECOND) if allowed else 0,
        )
        entity = Entity(RUN_COMMANDS, tenant, run, subject=admission.identity.subject)
        payload = {
            "app": application.app,
            "release": release,
            "key_id": admission.key_id,
            "deadline": admission.deadline,
        }
        event = self._log.sealer.seal(entity, Head(), "run.submitted", now, payload, admission.SerializeToString())
        change = {
            "tenant": tenant,
            "run": run,
            "app": application.app,
            "release": release,
            "subject": admission.identity.subject,
            "actor": admission.identity.actor,
            "forked_from": admission.fork.run or None,
            "idempotency_key": key or None,
            "admitted_at": now,
            "tenant_version": tenant_version,
        }
        if joins_thread:
            change |= {
                "thread": admission.turn.thread,
                "thread_key": admission.turn.thread_key,
                "turn": admission.turn.number,
            }
        lock = f"{tenant} {application.app} {admission.turn.thread_key} {key}"
        return Write(lock, change, (event,), application.digest if key else None)

    async def _next_turn(self, tenant: str, thread_key: str) -> int:
        query = "SELECT turns FROM threads WHERE (tenant, thread_key) = (%s, %s)"
        row = await self._database.first(query, (tenant, thread_key))
        return int(row.turns) + 1 if row else 1

    async def _active_release(self, tenant: str, app: str) -> _Active:
        if active := self._active.get((tenant, app)):
            return active
        row = await self._database.first(
            "SELECT release, version FROM tenants JOIN active_releases USING (tenant) WHERE (tenant, app) = (%s, %s)",
            (tenant, app),
        )
        if row is None:
            if not app:
                raise Invalid("`app` is missing. `surerun apps list` shows the apps.")
            apps = await self._database.fetch("SELECT app FROM active_releases WHERE tenant = %s", (tenant,))
            hint = nearest(app[:100], [row.app for row in apps]) or " Register it with `surerun apply -f FILE`."
            raise NotFound(f"There is no app named `{app[:100]}`.{hint}")
        active = self._active[tenant, app] = _Active(*row)
        return active

    async def _earlier(self, application: _Application) -> Admitted | None:
        row = await self._database.first(
            "SELECT run, request_hash FROM runs WHERE (tenant, app, idempotency_key) = (%s, %s, %s)",
            (application.tenant, application.app, application.idempotency_key),
        )
        if row and row.request_hash != application.digest:
            raise Conflict("This idempotency key was used for another request. Use a new key for a new run.")
        return Admitted(row.run, new=False) if row else None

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
