"""Starts the parts that both gateways have."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import aiohttp
from pydantic import Field, field_validator

from surerun_internal.v1 import gateways_pb2
from surerun_kernel.authority import RemoteAuthority
from surerun_kernel.gateway.egress import AllowList, open_session
from surerun_kernel.gateway.fences import Fences
from surerun_kernel.gateway.vault import Vault
from surerun_kernel.leases import Lease
from surerun_kernel.rpc.api import Method, methods
from surerun_kernel.rpc.link import Link
from surerun_kernel.service import Service
from surerun_kernel.settings import Secret, ServiceSettings

MIGRATIONS = {"gateway": Path(__file__).parent / "sql"}


class GatewaySettings(ServiceSettings):
    control_address: str = Field(description="control's gRPC address")
    credential_key: Secret = Field(description="encrypts stored credentials; this gateway's alone")
    egress_allow: str = Field("", description="what may be called: networks, public, private, loopback; by commas")

    @field_validator("egress_allow")
    @classmethod
    def _is_a_list_of_networks(cls, entries: str) -> str:
        AllowList(entries.split(","))
        return entries


Settings = TypeVar("Settings", bound=GatewaySettings)


@dataclass(frozen=True, slots=True)
class Gateway:
    control: Link
    authority: RemoteAuthority
    fences: Fences
    vault: Vault
    lease: Lease
    http: aiohttp.ClientSession

    @classmethod
    async def start(cls, service: Service[Settings], migrations: Mapping[str, Path]) -> "Gateway":
        settings = service.settings
        await service.prepare({**MIGRATIONS, **migrations})
        control = service.link("control", settings.control_address)
        return cls(
            control,
            RemoteAuthority(control),
            Fences(service.database),
            Vault(service.database, settings.credential_key.get_secret_value()),
            await service.lease(),
            await service.resources.enter_async_context(open_session(AllowList(settings.egress_allow.split(",")))),
        )

    def methods(self) -> list[Method]:
        return [
            *methods(gateways_pb2, "FenceService", self.fences),
            *methods(gateways_pb2, "CredentialService", self.vault),
        ]
