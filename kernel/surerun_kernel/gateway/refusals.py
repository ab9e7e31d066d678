"""How a gateway's core says no before anything is dispatched."""

from typing import Protocol

from surerun_internal.v1.gateways_pb2 import Failure, Origin
from surerun_kernel.definitions.manifest import TenantView
from surerun_kernel.errors import Fenced


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(code=code, message=message)


class Secrets(Protocol):
    async def reveal(self, tenant: str, name: str) -> str:
        """Raises `Refusal` when there is no such credential."""


def superseded(run: str, epoch: int) -> Fenced:
    return Fenced(f"Run {run} has moved on from epoch {epoch}.")


def check_key(origin: Origin, tenant: TenantView) -> None:
    if origin.key_id in tenant.revoked_keys:
        raise Refusal("key_revoked", "The key that started this run has been revoked.")
