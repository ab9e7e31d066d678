"""Signs heads, and tells real ones from forged ones."""

import hashlib
import hmac
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import orjson

from surerun import jsonform
from surerun.v1.audit_pb2 import SignedHead


class Notary:
    def __init__(self, secret: str, retired_public_keys: Iterable[str] = ()) -> None:
        self._seed = hmac.digest(secret.encode(), b"surerun audit key", hashlib.sha256)
        self._retired = {key.strip() for key in retired_public_keys} - {""}

    @cached_property
    def _ed25519(self) -> Any:
        from cryptography.hazmat.primitives.asymmetric import ed25519  # control needs the library for nothing else

        return ed25519

    @cached_property
    def _key(self) -> Any:
        return self._ed25519.Ed25519PrivateKey.from_private_bytes(self._seed)

    @property
    def public_key(self) -> str:
        return str(self._key.public_key().public_bytes_raw().hex())

    def sign(self, head: SignedHead) -> None:
        head.public_key = self.public_key
        head.signature = self._key.sign(_signed_bytes(head)).hex()

    def objection(self, head: SignedHead, tenant: str) -> str:
        """Why the head proves nothing about this tenant, if it does not."""
        from cryptography.exceptions import InvalidSignature

        if head.public_key not in {self.public_key, *self._retired}:
            return "was signed by a key that is neither this stack's nor in SURERUN_AUDIT_RETIRED_KEYS"
        try:
            key = self._ed25519.Ed25519PublicKey.from_public_bytes(bytes.fromhex(head.public_key))
            key.verify(bytes.fromhex(head.signature), _signed_bytes(head))
        except (InvalidSignature, ValueError):
            return "does not match its signature"
        return "" if head.tenant == tenant else "is another tenant's"


def _signed_bytes(head: SignedHead) -> bytes:
    fields = jsonform.to_json(head)
    del fields["signature"]
    return b"surerun audit head v1\n" + orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)
