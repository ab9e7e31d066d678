"""Who may read and write which memories: keys through the public API, and runs through the internal one."""

import secrets
from datetime import UTC, datetime
from typing import Any

import orjson

from surerun import jsonform
from surerun.v1 import memories_pb2 as pb
from surerun_control import submissions
from surerun_control.memory_store import Audience, MemoryStore, Statement, memory_id, not_found
from surerun_internal.v1.memory_pb2 import RecallRequest, RecallResponse, RememberRequest, RememberResponse
from surerun_kernel.database import Database
from surerun_kernel.definitions.loading import nearest
from surerun_kernel.errors import Conflict, Invalid, NotFound, TooLarge
from surerun_kernel.identity import Caller

LARGEST_CONTENT = 4096
_LEVELS = jsonform.enum_names(pb.TrustLevel.DESCRIPTOR)


class Memories:
    def __init__(self, database: Database, store: MemoryStore) -> None:
        self._database = database
        self._store = store

    async def add_memory(self, request: pb.AddMemoryRequest, caller: Caller) -> pb.AddMemoryResponse:
        caller.require_tenant()
        if request.tenant_wide and (request.subject or request.thread):
            raise Invalid("A tenant-wide memory has no `subject` and no `thread`. Give one or the other.")
        if request.thread and not request.app:
            raise Invalid("A thread belongs to an app. Give `app` as well as `thread`.")
        subject = "" if request.tenant_wide else submissions.label("`subject`", request.subject) or caller.subject
        statement = _statement(request.content, _level(request.trust_level, "user_statement"), subject, caller)
        audience = Audience(caller.tenant, subject, request.app, submissions.label("`thread`", request.thread))
        ttl = submissions.seconds(request.ttl, "ttl")
        await self._check_app(caller.tenant, request.app)
        key = submissions.label("An idempotency key", request.idempotency_key) or secrets.token_hex()
        id = memory_id(caller.tenant, "key", caller.key_id, subject, key)
        await self._store.add(id, audience, statement, ttl)
        return pb.AddMemoryResponse(id=id)

    async def revise_memory(self, request: pb.ReviseMemoryRequest, caller: Caller) -> pb.ReviseMemoryResponse:
        entry = await self._changeable(request.id, caller)
        if entry is None or (entry.expires_at and entry.expires_at <= datetime.now(UTC)):
            raise not_found(request.id)
        statement = _statement(request.content, _level(request.trust_level, entry.trust_level), entry.subject, caller)
        if request.expected_revision not in (0, entry.revision):
            raise Conflict(f"The memory is at revision {entry.revision}. Read it again before you revise it.")
        return pb.ReviseMemoryResponse(revision=await self._store.revise(entry, statement))

    async def forget_memory(self, request: pb.ForgetMemoryRequest, caller: Caller) -> pb.ForgetMemoryResponse:
        if entry := await self._changeable(request.id, caller):
            await self._store.forget(entry, caller.key_id)
        return pb.ForgetMemoryResponse()

    async def list_memories(self, request: pb.ListMemoriesRequest, caller: Caller) -> pb.ListMemoriesResponse:
        caller.require_tenant()
        subject = request.subject or ("" if caller.has("memory") else caller.subject)
        if not _speaks_for(caller, subject):
            caller.require("memory")
        limit, before = submissions.page(request.limit, request.page_token)
        filters: dict[str, str | int] = {"subject": subject, "app": request.app, "thread": request.thread}
        rows = await self._store.page(caller.tenant, filters | {"before": before}, limit + 1)
        return pb.ListMemoriesResponse(
            memories=[_memory(row) for row in rows[:limit] if row.body],
            next_page_token=str(rows[limit - 1].number) if len(rows) > limit else "",
        )

    async def recall(self, request: RecallRequest) -> RecallResponse:
        response = RecallResponse()
        for row in await self._store.recall(Audience(request.tenant, request.subject, request.app, request.thread)):
            body = orjson.loads(row.body)
            response.memories.add(
                id=row.id, content=body["content"], trust_level=row.trust_level, source=body["source"]
            )
        return response

    async def remember(self, request: RememberRequest) -> RememberResponse:
        """The subject and the app are the run's own, and the level is never the model's to choose."""
        tenant = request.tenant
        query = "SELECT subject, app FROM runs WHERE (tenant, run) = (%s, %s)"
        if (run := await self._database.first(query, (tenant, request.run))) is None:
            raise NotFound(f"There is no run {request.run}.")
        statement = Statement(_content(request.content), "model_inference", f"run:{request.run}", request.key_id)
        id = memory_id(tenant, "operation", request.operation_key)
        await self._store.add(id, Audience(tenant, run.subject, run.app, request.thread), statement)
        return RememberResponse(id=id)

    async def _changeable(self, id: str, caller: Caller) -> Any:
        caller.require_tenant()
        if entry := await self._store.find(caller.tenant, id):
            if entry.subject and not _speaks_for(caller, entry.subject):
                raise not_found(id)
            if not entry.subject or entry.trust_level == "authoritative_fact":
                caller.require("memory")
        return entry

    async def _check_app(self, tenant: str, app: str) -> None:
        """A memory for a mistyped app would never be shown."""
        query = "SELECT app FROM active_releases WHERE tenant = %s"
        if app and app not in (apps := [row.app for row in await self._database.fetch(query, (tenant,))]):
            raise NotFound(f"There is no app named `{app[:100]}`.{nearest(app[:100], apps)}")


def _speaks_for(caller: Caller, subject: str) -> bool:
    return caller.has("memory") or (bool(subject) and (subject == caller.subject or caller.has("delegate")))


def _level(number: int, default: str) -> str:
    if number == pb.TRUST_LEVEL_SECURITY_DECISION:
        raise Invalid("A `security_decision` is never stored, since no memory grants a permission. Use a key's scopes.")
    if number and number not in _LEVELS:
        raise Invalid(f"{number} is not a trust level.")
    return _LEVELS[number] if number else default


def _statement(content: str, level: str, subject: str, caller: Caller) -> Statement:
    if level != "user_statement" or not _speaks_for(caller, subject):
        caller.require("memory")
    return Statement(_content(content), level, f"key:{caller.key_id}", caller.key_id)


def _content(text: str) -> str:
    if (size := len(text.encode())) > LARGEST_CONTENT:
        raise TooLarge(f"The memory has {size:,} bytes, and the limit is {LARGEST_CONTENT:,}. Shorten or split it.")
    if not text.strip():
        raise Invalid("`content` is empty. Give the text to remember.")
    return text


def _memory(row: Any) -> pb.Memory:
    body = orjson.loads(row.body)
    return pb.Memory(
        id=row.id,
        content=body["content"],
        trust_level=pb.TrustLevel.Value(f"TRUST_LEVEL_{row.trust_level.upper()}"),
        source=body["source"],
        subject=row.subject,
        app=row.app,
        thread=row.thread,
        revision=row.revision,
        created_at=row.created_at,
        expires_at=row.expires_at,
    )
