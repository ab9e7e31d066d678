"""Asking control what a tenant allows."""

import time
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cachetools import LRUCache

from surerun_internal.v1.authority_pb2 import (
    GetManifestRequest,
    GetManifestResponse,
    GetTenantRequest,
    GetTenantResponse,
)
from surerun_kernel.batching import Flights
from surerun_kernel.definitions.manifest import Manifest, TenantView
from surerun_kernel.errors import Unavailable

if TYPE_CHECKING:  # the cores need only the protocol, and must load without gRPC
    from surerun_kernel.rpc.link import Link

FRESH_SECONDS = 1.0
"""How long after it was asked for an answer may be used. A call that takes a right away waits this long."""


class Authority(Protocol):
    """Both methods raise `Unavailable` when control cannot be reached, and then nothing may be dispatched."""

    async def tenant(self, tenant: str, at_least: int = 0) -> TenantView: ...

    async def manifest(self, tenant: str, release: str) -> Manifest: ...


class _Answer(NamedTuple):
    view: TenantView
    version: int
    stale_at: float


class RemoteAuthority:
    def __init__(self, control: "Link") -> None:
        self._control = control
        self._answers: dict[str, _Answer] = {}
        self._asking: Flights[str, None] = Flights()
        self._manifests: LRUCache[tuple[str, str], Manifest] = LRUCache(4096)
        self._loading: Flights[tuple[str, str], Manifest] = Flights()

    async def tenant(self, tenant: str, at_least: int = 0) -> TenantView:
        began, questions = time.monotonic(), 0
        while True:
            answer = self._answers.get(tenant)
            if answer and answer.stale_at > began and answer.version >= at_least:
                return answer.view
            if questions == 2:  # the first may have been asked before this call began, but not the second
                raise Unavailable(f"Control does not have version {at_least} of the tenant. Try again shortly.")
            questions += 1
            await self._asking.join(tenant, lambda: self._ask(tenant))

    async def newest(self, tenant: str) -> TenantView:
        """Asked for after this call began, for a caller that may have just added something."""
        for _ in range(2 if tenant in self._asking else 1):
            await self._asking.join(tenant, lambda: self._ask(tenant))
        return self._answers[tenant].view

    async def _ask(self, tenant: str) -> None:
        stale_at, known = time.monotonic() + FRESH_SECONDS, self._answers.get(tenant)
        request = GetTenantRequest(tenant=tenant, known_version=known.version if known else 0)
        response = await self._control.ask(request, GetTenantResponse)
        view = known.view if known and not response.view else TenantView.model_validate_json(response.view)
        self._answers[tenant] = _Answer(view, response.version, stale_at)

    async def manifest(self, tenant: str, release: str) -> Manifest:
        try:
            return self._manifests[tenant, release]
        except KeyError:
            return await self._loading.join((tenant, release), lambda: self._load(tenant, release))

    async def _load(self, tenant: str, release: str) -> Manifest:
        response = await self._control.ask(GetManifestRequest(tenant=tenant, release=release), GetManifestResponse)
        manifest = self._manifests[tenant, release] = Manifest.model_validate_json(response.manifest)
        return manifest
