"""Keeps a run's former owners from making calls."""

from psycopg.types.json import Jsonb

from surerun_internal.v1.gateways_pb2 import Origin, RaiseFenceRequest, RaiseFenceResponse
from surerun_kernel.batching import Batcher
from surerun_kernel.database import Database
from surerun_kernel.gateway.refusals import superseded


class Fences:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._raises = Batcher(self._raise)
        self._checks = Batcher(self._check)

    async def raise_fence(self, request: RaiseFenceRequest) -> RaiseFenceResponse:
        await self._raises.submit((request.tenant, request.run, request.epoch))
        return RaiseFenceResponse()

    async def _raise(self, fences: list[tuple[str, str, int]]) -> list[object]:
        return await self._database.fetch(
            "SELECT raise_fence(f->>0, f->>1, (f->2)::integer) FROM jsonb_array_elements(%b) f",
            (Jsonb(sorted(fences)),),
        )

    async def check(self, origin: Origin) -> None:
        """For calls that write nothing here. A write checks the fence in its own statement, under the tenant's lock."""
        if await self._checks.submit((origin.tenant, origin.run)) > origin.epoch:
            raise superseded(origin.run, origin.epoch)

    async def _check(self, runs: list[tuple[str, str]]) -> list[int]:
        rows = await self._database.fetch(
            "SELECT coalesce((SELECT epoch FROM fences WHERE tenant = r->>0 AND run = r->>1), 0)"
            " FROM jsonb_array_elements(%b) r",
            (Jsonb(runs),),
        )
        return [row[0] for row in rows]
