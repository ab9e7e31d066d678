"""Keys: making, revoking, and telling who is calling."""

import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

import orjson
from cachetools import LRUCache

from surerun.v1.tenants_pb2 import (
    CreateKeyRequest,
    CreateKeyResponse,
    ListKeysRequest,
    ListKeysResponse,
    RevokeKeyRequest,
    RevokeKeyResponse,
)
from surerun_control.changes import Changes, TenantChange
from surerun_kernel.authority import FRESH_SECONDS
from surerun_kernel.database import Database
from surerun_kernel.errors import Invalid, NotFound, Unauthenticated
from surerun_kernel.identity import Caller, key_digest, new_id, same_secret

OPERATOR = Caller("", "operator", "operator", scopes=frozenset({"operator"}))
_LABEL = re.compile(r"[^\x00-\x1f\x7f]{1,200}")
_MOST_LABELS = 1000


def new_key() -> str:
    return f"sr_{secrets.token_urlsafe(32)}"


async def add_key(change: TenantChange, key: str, subject: str, groups: Sequence[str], scopes: Sequence[str]) -> str:
    key_id = new_id("key")
    await change.fetch(
        "INSERT INTO keys (tenant, id, digest, subject, groups, scopes) VALUES (%s, %s, %s, %s, %s, %s)",
        (change.tenant, key_id, key_digest(key), subject, list(groups), list(scopes)),
    )
    await change.audit("key", key_id, "created", orjson.dumps({"subject": subject, "groups": groups, "scopes": scopes}))
    return key_id


class Keys:
    def __init__(self, database: Database, changes: Changes, operator_key: str) -> None:
        self._database = database
        self._changes = changes
        self._operator_key = operator_key
        self._callers: LRUCache[object, tuple[float, Caller]] = LRUCache(100_000)

    async def authenticate(self, key: str) -> Caller:
        if same_secret(key, self._operator_key):
            return OPERATOR
        return await self._caller("digest = %s", (key_digest(key),))

    async def confirm(self, caller: Caller) -> None:
        """For an answer that was held back: the key may have been revoked meanwhile."""
        await self.holder(caller.tenant, caller.key_id)

    async def holder(self, tenant: str, key_id: str) -> Caller:
        return await self._caller("(tenant, id) = (%s, %s)", (tenant, key_id))

    async def _caller(self, condition: str, params: tuple[Any, ...]) -> Caller:
        asked_at = time.monotonic()
        if (known := self._callers.get(params)) and known[0] > asked_at:
            return known[1]
        row = await self._database.first(f"SELECT * FROM keys WHERE {condition} AND NOT revoked", params)
        if row is None:
            raise Unauthenticated("The key is not valid here, or has been revoked. `surerun key create` makes one.")
        caller = Caller(row.tenant, row.id, row.subject, tuple(row.groups), frozenset(row.scopes))
        self._callers[params] = asked_at + FRESH_SECONDS, caller
        return caller

    async def create_key(self, request: CreateKeyRequest, caller: Caller) -> CreateKeyResponse:
        caller.require("admin")
        groups, scopes = sorted(set(request.groups)), sorted(set(request.scopes))
        if len(groups) + len(scopes) > _MOST_LABELS or not all(
            map(_LABEL.fullmatch, [request.subject, *groups, *scopes])
        ):
            raise Invalid(
                "A key needs a `subject`. It, and each of up to 1,000 groups and scopes, has 1 to 200 characters"
                " and no control characters."
            )
        if "operator" in scopes:
            raise Invalid("`operator` is not a scope that a tenant's key can have.")
        key = new_key()
        async with self._changes.to(caller.tenant, caller) as change:
            key_id = await add_key(change, key, request.subject, groups, scopes)
        return CreateKeyResponse(id=key_id, key=key)

    async def list_keys(self, _: ListKeysRequest, caller: Caller) -> ListKeysResponse:
        caller.require("admin")
        response = ListKeysResponse()
        for row in await self._database.fetch("SELECT * FROM keys WHERE tenant = %s ORDER BY id", (caller.tenant,)):
            key = response.keys.add(id=row.id, subject=row.subject, groups=row.groups, scopes=row.scopes)
            key.revoked = row.revoked
            key.created_at.FromDatetime(row.created_at)
        return response

    async def revoke_key(self, request: RevokeKeyRequest, caller: Caller) -> RevokeKeyResponse:
        caller.require("admin")
        async with self._changes.to(caller.tenant, caller) as change:
            keys = await change.fetch(
                "SELECT id, revoked FROM keys"
                " WHERE tenant = %s AND (id = %s OR 'admin' = ANY (scopes) AND NOT revoked)",
                (caller.tenant, request.id),
            )
            if (key := next((key for key in keys if key.id == request.id), None)) is None:
                raise NotFound(f"There is no key `{request.id[:100]}`. `surerun key list` shows their ids.")
            if len(keys) == 1:
                raise Invalid("This is the tenant's last key with the scope `admin`. Create another one first.")
            if not key.revoked:
                await change.fetch(
                    "UPDATE keys SET revoked = true WHERE (tenant, id) = (%s, %s)", (caller.tenant, key.id)
                )
                await change.audit("key", key.id, "revoked")
            change.restricts = True
        return RevokeKeyResponse()
