"""Releases by id. They never change, so they are cached for good."""

from cachetools import LRUCache

from surerun_kernel.database import Database
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.errors import NotFound


class Manifests:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: LRUCache[tuple[str, str], Manifest] = LRUCache(4096)

    async def encoded(self, tenant: str, release: str) -> bytes:
        row = await self._database.first(
            "SELECT manifest FROM releases WHERE (tenant, id) = (%s, %s)", (tenant, release)
        )
        if row is None:
            raise NotFound(f"There is no release `{release[:100]}`. `surerun releases list` shows them.")
        return bytes(row.manifest)

    async def get(self, tenant: str, release: str) -> Manifest:
        if (manifest := self._known.get((tenant, release))) is None:
            manifest = self._known[tenant, release] = Manifest.model_validate_json(await self.encoded(tenant, release))
        return manifest
