"""What the other services ask control. It calls nobody and has its own pool, so it answers however busy they are."""

from typing import Any

import orjson

from surerun_control.manifests import Manifests
from surerun_internal.v1.authority_pb2 import (
    GetKeysRequest,
    GetKeysResponse,
    GetManifestRequest,
    GetManifestResponse,
    GetTenantRequest,
    GetTenantResponse,
    KeyHolder,
)
from surerun_internal.v1.bodies_pb2 import GetBodyRequest, GetBodyResponse
from surerun_kernel.database import Database
from surerun_kernel.definitions.manifest import binding_name
from surerun_kernel.definitions.models import Model
from surerun_kernel.errors import NotFound
from surerun_kernel.events.chain import Entity
from surerun_kernel.events.log import EventLog
from surerun_kernel.topics import TOPICS


class AuthorityApi:
    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log
        self._manifests = Manifests(database)

    async def get_tenant(self, request: GetTenantRequest) -> GetTenantResponse:
        """The version is read first, so a view is never older than its version says."""
        tenant = await self._database.first("SELECT * FROM tenants WHERE tenant = %s", (request.tenant,))
        if tenant is None:
            raise NotFound(f"There is no tenant `{request.tenant}`.")
        if tenant.version == request.known_version:
            return GetTenantResponse(version=tenant.version)
        revoked = await self._database.fetch("SELECT id FROM keys WHERE tenant = %s AND revoked", (request.tenant,))
        view: dict[str, Any] = {
            "revoked_keys": [key.id for key in revoked],
            "max_concurrent_runs": tenant.max_concurrent_runs,
        }
        # Bindings are read afterwards and never deleted, so each of these names has one.
        specs = await self._database.fetch(
            "SELECT name, spec FROM definitions WHERE tenant = %s AND kind = 'Model'", (request.tenant,)
        )
        view["model_bindings"] = {name: binding_name(Model.model_validate_json(spec)) for name, spec in specs}
        for row in await self._database.fetch("SELECT * FROM bindings WHERE tenant = %s", (request.tenant,)):
            view.setdefault(row.kind, {})[row.name] = orjson.Fragment(row.binding)
        return GetTenantResponse(version=tenant.version, view=orjson.dumps(view))

    async def get_keys(self, request: GetKeysRequest) -> GetKeysResponse:
        rows = await self._database.fetch(
            "SELECT digest, tenant, id, subject, groups, scopes FROM keys WHERE digest = ANY (%s) AND NOT revoked",
            (list(request.digests),),
        )
        return GetKeysResponse(keys=[KeyHolder(**row._asdict()) for row in rows])

    async def get_manifest(self, request: GetManifestRequest) -> GetManifestResponse:
        return GetManifestResponse(manifest=await self._manifests.encoded(request.tenant, request.release))

    async def get_body(self, request: GetBodyRequest) -> GetBodyResponse:
        entity = Entity(TOPICS[request.topic], request.tenant, request.entity)
        for event in await self._log.read(entity, after=request.revision - 1, limit=1):
            if event.body is not None and event.envelope["body_hash"] == request.body_hash:
                return GetBodyResponse(body=event.body)
        raise NotFound(f"There is no such body of {request.entity}.")
