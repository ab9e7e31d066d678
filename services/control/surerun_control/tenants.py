"""Tenants, which only the operator makes."""

import re

from surerun.v1.tenants_pb2 import CreateTenantRequest, CreateTenantResponse, ListTenantsRequest, ListTenantsResponse
from surerun_control.changes import Changes
from surerun_control.keys import OPERATOR, add_key, new_key
from surerun_kernel.database import Database
from surerun_kernel.errors import Conflict, Invalid
from surerun_kernel.identity import Caller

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

    async def create_tenant(self, request: CreateTenantRequest, caller: Caller) -> CreateTenantResponse:
        caller.require("operator")
        if not _NAME.fullmatch(request.name):
            raise Invalid("A tenant's name has up to 63 letters, digits, _ . and -, and starts with a letter or digit.")
        key = new_key()
        if not await self.ensure(request.name, key):
            raise Conflict(f"The tenant `{request.name}` exists already. Choose another name.")
        return CreateTenantResponse(tenant=request.name, key=key)

    async def list_tenants(self, _: ListTenantsRequest, caller: Caller) -> ListTenantsResponse:
        caller.require("operator")
        response = ListTenantsResponse()
        for row in await self._database.fetch("SELECT tenant, created_at FROM tenants ORDER BY tenant"):
            response.tenants.add(name=row.tenant).created_at.FromDatetime(row.created_at)
        return response
