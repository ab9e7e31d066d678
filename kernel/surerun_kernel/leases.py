"""A replica's proof of life, on the database's clock. One lease covers all the work that the replica holds."""

from surerun_kernel.database import Database
from surerun_kernel.identity import new_id

LEASE_SECONDS = 3
RENEW_SECONDS = 1


class Lease:
    """A lapsed lease only invites others to take the work over. Epochs and revisions are what fence the holder."""

    def __init__(self, database: Database, address: str) -> None:
        self.holder = new_id("replica")
        self._database = database
        self._address = address

    async def renew(self) -> None:
        await self._database.fetch(
            "INSERT INTO leases VALUES (%s, %s, now() + make_interval(secs => %s))"
            " ON CONFLICT (holder) DO UPDATE SET expires_at = excluded.expires_at",
            (self.holder, self._address, LEASE_SECONDS),
        )

    async def release(self) -> None:
        await self._database.fetch(
            "WITH forgotten AS (DELETE FROM leases WHERE expires_at < now() - interval '7 days')"
            " UPDATE leases SET expires_at = now() WHERE holder = %s",
            (self.holder,),
        )
