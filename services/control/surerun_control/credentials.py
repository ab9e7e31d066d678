"""Handing a secret to the gateway that keeps it. Control itself stores only its id."""

from surerun_internal.v1.gateways_pb2 import StoreCredentialRequest, StoreCredentialResponse
from surerun_kernel.errors import Invalid
from surerun_kernel.rpc.link import Link

_LONGEST_SECRET = 16_384


async def store_secret(gateway: Link, tenant: str, variable: str, secret: str) -> str:
    if len(secret) > _LONGEST_SECRET or not (secret.isascii() and secret.isprintable()):
        raise Invalid(f"${variable} cannot be sent in a header: it must be one line of at most 16 KiB of ASCII.")
    return (await gateway.ask(StoreCredentialRequest(tenant=tenant, secret=secret), StoreCredentialResponse)).id
