"""What the other services ask control. It calls nobody and has its own pool, so it answers however busy they are."""

from typing import Any

import orjson

from surerun_internal.v1.authority_pb2 import (
    GetManifestRequest,
    GetManifestResponse,
    GetTenantRequest,
    GetTenantResponse,
)
from surerun_internal.v1.bodies_pb2 import GetBodyRequest, GetBodyResponse
from surerun_kernel.database import Database
from surerun_kernel.errors import NotFound
from surerun_kernel.events.chain import Entity
from surerun_kernel.events.log import EventLog
from surerun_kernel.topics import TOPICS


class AuthorityApi:
    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log

    async def get_tenant(self, request: GetTenantRequest) -> GetTenantResponse:
        """The version is read first, so a view is never older than its version says."""
        tenant = await self._database.first("SELECT version FROM tenants WHERE tenant = %s", (request.tenant,))
        if tenant is None:
            raise NotFound(f"There is no tenant `{request.tenant}`.")
        if tenant.version == request.known_version:
            return GetTenantResponse(version=tenant.version)
        rows = await self._database.fetch(
            "SELECT kind, name, binding AS data FROM bindings WHERE tenant = %(tenant)s"
            " UNION ALL SELECT kind, name, spec FROM definitions WHERE tenant = %(tenant)s AND kind = 'Budget'"
            " UNION ALL SELECT 'Key', id, NULL FROM keys WHERE tenant = %(tenant)s AND revoked",
            {"tenant": request.tenant},
        )

        def of(kind: str) -> dict[str, Any]:
            return {row.name: row.data and orjson.Fragment(row.data) for row in rows if row.kind == kind}

        view = {
            "models": of("Model"),
            "tools": of("Tool"),
            "budgets": list(of("Budget").values()),
            "revoked_keys": list(of("Key")),
        }
        return GetTenantResponse(version=tenant.version, view=orjson.dumps(view))

    async def get_manifest(self, request: GetManifestRequest) -> GetManifestResponse:
        row = await self._database.first(
            "SELECT manifest FROM releases WHERE (tenant, id) = (%s, %s)", (request.tenant, request.release)
        )
        if row is None:
            raise NotFound(f"There is no release `{request.release}`.")
        return GetManifestResponse(manifest=row.manifest)

    async def get_body(self, request: GetBodyRequest) -> GetBodyResponse:
        event = await self._log.get(Entity(TOPICS[request.topic], request.tenant, request.entity), request.revision)
        if event is None or event.body is None or event.envelope["body_hash"] != request.body_hash:
            raise NotFound(f"There is no such body of {request.entity}.")
        return GetBodyResponse(body=event.body)
