"""A tool's secrets, from the vault to their places in a request."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

from surerun_kernel.definitions.endpoints import Auth
from surerun_kernel.gateway.refusals import Refusal, Secrets
from surerun_kernel.gateway.scrubbing import Scrubber


@dataclass(frozen=True, slots=True, repr=False)
class Credentials:
    headers: dict[str, str] = field(default_factory=dict)
    query: dict[str, str] = field(default_factory=dict)
    scrubber: Scrubber = field(default_factory=Scrubber)


NO_CREDENTIALS = Credentials()


class Keyring:
    def __init__(self, vault: Secrets) -> None:
        self._vault = vault
        self._scrubbers: LRUCache[frozenset[str], Scrubber] = LRUCache(4096)

    async def reveal(self, tenant: str, ids: Mapping[str, str], variable: str) -> str:
        """`ids` are a binding's. Raises `Refusal`."""
        if variable not in ids:
            raise Refusal("credential_missing", f"${variable} was not set when the tool was applied. Apply it again.")
        return await self._vault.reveal(tenant, ids[variable])

    def scrubber(self, secrets: frozenset[str]) -> Scrubber:
        if (scrubber := self._scrubbers.get(secrets)) is None:
            scrubber = self._scrubbers[secrets] = Scrubber(secrets)
        return scrubber

    async def open(self, tenant: str, ids: Mapping[str, str], auth: Auth | None) -> Credentials:
        if auth is None:
            return NO_CREDENTIALS
        headers = {name: await self.reveal(tenant, ids, variable) for name, variable in auth.header_env.items()}
        query = {name: await self.reveal(tenant, ids, variable) for name, variable in auth.query_env.items()}
        # A header may name its secret first, as in `Token abc` or `session=abc`, and a backend may quote either.
        secrets = {
            *query.values(),
            *headers.values(),
            *(re.sub(r"^[A-Za-z_-]+[ =](?=[^=]{4})", "", value) for value in headers.values()),
        }
        if auth.bearer_env:
            secrets.add(token := await self.reveal(tenant, ids, auth.bearer_env))
            headers["Authorization"] = f"Bearer {token}"
        if auth.basic_env:
            user, _, password = (await self.reveal(tenant, ids, auth.basic_env)).partition(":")
            encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
            headers["Authorization"] = f"Basic {encoded}"
            # Some services take their key as the user, with a fixed word or nothing for the password.
            secrets |= {encoded, encoded.rstrip("="), password if len(password) >= 4 else user}
            secrets.add(user if len(user) >= 20 else "")
        return Credentials(headers, query, self.scrubber(frozenset(secrets)))
