"""Names for things, and for whoever acts on them."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass

from surerun_kernel.errors import Denied, Unauthenticated


def new_id(prefix: str) -> str:
    """An unguessable id that sorts by time, so that indexes grow at one end."""
    return f"{prefix}_{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"


def trace_id(tenant: str, run: str) -> str:
    """Every service derives the same trace id for a run, so none has to be passed along."""
    return hashlib.blake2b(f"{tenant}/{run}".encode(), digest_size=16).hexdigest()


def bearer_token(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated("No key was sent. Send one as `Authorization: Bearer KEY`.")
    return token.strip()


def key_digest(key: str) -> bytes:
    """Keys are long and random, so a fast hash is as good as a slow one."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def same_secret(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


@dataclass(frozen=True, slots=True)
class Caller:
    """Who a key stands for. It comes from the key alone, never from a request or a model."""

    tenant: str
    key_id: str
    subject: str
    groups: tuple[str, ...] = ()
    scopes: frozenset[str] = frozenset()

    def has(self, scope: str) -> bool:
        return scope in self.scopes or ("admin" in self.scopes and scope != "operator")

    def require_tenant(self) -> None:
        if not self.tenant:
            raise Denied("The operator's key belongs to no tenant. Use a tenant's key.")

    def require(self, scope: str) -> None:
        if self.has(scope):
            return
        if scope == "operator":
            raise Denied("This needs the operator's key.")
        self.require_tenant()
        raise Denied(f"This key lacks the scope `{scope}`. Make one with `surerun key create --scope {scope}`.")
