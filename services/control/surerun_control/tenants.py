"""Tenants, which only the operator makes."""

import re
from typing import Any

import orjson

from surerun.v1 import tenants_pb2 as pb
from surerun_control.changes import Changes
from surerun_control.keys import OPERATOR, add_key, new_key
from surerun_kernel.database import Database
from surerun_kernel.errors import Conflict, Invalid
from surerun_kernel.identity import Caller

_LARGEST_QUOTA = 1_000_000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class Tenants:
    def __init__(self, database: Database, changes: Changes) -> None:
        self._database = database
        self._changes = changes

    async def ensure(self, name: str, key: str) -> bool:
        """Creates the tenant with this as its first key. False when the tenant exists."""
        async with self._changes.to(name, OPERATOR, create=True) as change:
            if created := change.changed:
                await add_key(change, key, "admin", [], ["admin"])
        return created

    async def create_tenant(self, request: pb.CreateTenantRequest, caller: Caller) -> pb.CreateTenantResponse:
        caller.require("operator")
        if not _NAME.fullmatch(request.name):
            raise Invalid("A tenant's name has up to 63 letters, digits, _ . and -, and starts with a letter or digit.")
        key = new_key()
        if not await self.ensure(request.name, key):
            raise Conflict(f"The tenant `{request.name}` exists already. Choose another name.")
        return pb.CreateTenantResponse(tenant=request.name, key=key)

    async def update_tenant(self, request: pb.UpdateTenantRequest, caller: Caller) -> pb.UpdateTenantResponse:
        caller.require("operator")
        if request.max_concurrent_runs > _LARGEST_QUOTA:
            raise Invalid(f"`max_concurrent_runs` is at most {_LARGEST_QUOTA:,}, or 0 for the default.")
        async with self._changes.to(request.name, caller) as change:
            if request.HasField("max_concurrent_runs"):
                quota = request.max_concurrent_runs
                await change.fetch(
                    "UPDATE tenants SET max_concurrent_runs = %s WHERE tenant = %s", (quota, change.tenant)
                )
                await change.audit("tenant", change.tenant, "updated", orjson.dumps({"max_concurrent_runs": quota}))
                change.restricts = True
            (row,) = await change.fetch("SELECT * FROM tenants WHERE tenant = %s", (change.tenant,))
        return pb.UpdateTenantResponse(tenant=_tenant(row))

    async def list_tenants(self, _: pb.ListTenantsRequest, caller: Caller) -> pb.ListTenantsResponse:
        caller.require("operator")
        rows = await self._database.fetch("SELECT * FROM tenants ORDER BY tenant")
        return pb.ListTenantsResponse(tenants=map(_tenant, rows))


def _tenant(row: Any) -> pb.Tenant:
    tenant = pb.Tenant(name=row.tenant, max_concurrent_runs=row.max_concurrent_runs)
    tenant.created_at.FromDatetime(row.created_at)
    return tenant
