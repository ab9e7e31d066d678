"""Credentials, encrypted at rest under a key that only their gateway has."""

import hashlib
import hmac
import os

from cachetools import LRUCache
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from surerun_internal.v1.gateways_pb2 import StoreCredentialRequest, StoreCredentialResponse
from surerun_kernel.database import Database
from surerun_kernel.gateway.refusals import Refusal

_NONCE_SIZE = 12


class Vault:
    def __init__(self, database: Database, key: str) -> None:
        self._database = database
        self._cipher = AESGCM(hmac.digest(key.encode(), b"encryption", hashlib.sha256))
        self._naming_key = hmac.digest(key.encode(), b"naming", hashlib.sha256)
        self._opened: LRUCache[tuple[str, str], str] = LRUCache(4096)

    async def store_credential(self, request: StoreCredentialRequest) -> StoreCredentialResponse:
        name = hmac.digest(self._naming_key, f"{request.tenant}/{request.secret}".encode(), hashlib.sha256).hex()[:24]
        nonce = os.urandom(_NONCE_SIZE)
        sealed = nonce + self._cipher.encrypt(nonce, request.secret.encode(), f"{request.tenant}/{name}".encode())
        await self._database.fetch(
            "INSERT INTO credentials VALUES (%s, %s, %s) ON CONFLICT DO NOTHING", (request.tenant, name, sealed)
        )
        return StoreCredentialResponse(id=name)

    async def reveal(self, tenant: str, name: str) -> str:
        if (secret := self._opened.get((tenant, name))) is None:
            secret = self._opened[tenant, name] = await self._open(tenant, name)
        return secret

    async def _open(self, tenant: str, name: str) -> str:
        row = await self._database.first("SELECT sealed FROM credentials WHERE (tenant, id) = (%s, %s)", (tenant, name))
        if row is None:
            raise Refusal(
                "credential_missing", "The credential is not in this gateway's store. Apply the definition again."
            )
        nonce, ciphertext = row.sealed[:_NONCE_SIZE], row.sealed[_NONCE_SIZE:]
        try:
            return self._cipher.decrypt(nonce, ciphertext, f"{tenant}/{name}".encode()).decode()
        except InvalidTag:
            raise Refusal(
                "credential_missing",
                "The credential was stored under another SURERUN_CREDENTIAL_KEY. Apply the definition again.",
            ) from None
