"""The table of deliveries."""

from collections.abc import Sequence
from typing import Any

from psycopg.types.json import Jsonb

from surerun_internal.v1.notifications_pb2 import ListDeliveriesRequest, ListDeliveriesResponse
from surerun_kernel.database import Database
from surerun_tool_gateway.notifications.messages import Message

# An event stops being sent well before its row goes, so a replay never finds it both fresh and unknown.
_ADD = """
    INSERT INTO deliveries (tenant, id, app, run, facts, occurred_at)
    SELECT facts->>'tenant', id, facts->>'app', facts->>'run', facts, occurred_at
    FROM jsonb_to_recordset(%b) AS m (id text, facts jsonb), CAST(facts->>'time' AS timestamptz) AS occurred_at
    WHERE occurred_at > now() - interval '7 days' ON CONFLICT DO NOTHING
"""
_PRUNE = """
    DELETE FROM deliveries WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM deliveries WHERE occurred_at < now() - interval '30 days' LIMIT 5000 FOR UPDATE SKIP LOCKED
    )) RETURNING 1
"""
# It hops from app to app in the index, so a long backlog costs it nothing.
_LANES = """
    WITH RECURSIVE lanes AS (
        (SELECT tenant, app, due_at FROM deliveries WHERE due_at IS NOT NULL ORDER BY tenant, app, due_at LIMIT 1)
        UNION ALL
        SELECT following.* FROM lanes, LATERAL (
            SELECT tenant, app, due_at FROM deliveries
            WHERE due_at IS NOT NULL AND (tenant, app) > (lanes.tenant, lanes.app) ORDER BY tenant, app, due_at LIMIT 1
        ) following
    )
    SELECT tenant, app, extract(epoch FROM due_at - now())::float AS due_in FROM lanes ORDER BY random()
"""
_CLAIM = """
    UPDATE deliveries SET attempts = attempts + 1, due_at = now() + make_interval(secs => %s)
    WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM deliveries WHERE (tenant, app) = (%s, %s) AND due_at <= now()
        ORDER BY due_at LIMIT %s FOR UPDATE SKIP LOCKED
    )) RETURNING *
"""
_FILTERS = {
    "app": "app = %(app)s",
    "run": "run = %(run)s",
    "state": "state = %(state)s",
    "before": "number < %(before)s",
}


class Deliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, messages: Sequence[Message]) -> None:
        await self._database.fetch(_ADD, (Jsonb([message._asdict() for message in messages]),))

    async def lanes(self) -> list[Any]:
        """Each `tenant` and `app` that has something pending, and the seconds that it is `due_in`, in random order."""
        return await self._database.fetch(_LANES)

    async def claim(self, tenant: str, app: str, count: int, seconds: float) -> list[Any]:
        """A delivery that has not been settled after `seconds` is due again."""
        return await self._database.fetch(_CLAIM, (seconds, tenant, app, count))

    async def settle(self, delivery: Any, error: str, retry_in: float | None) -> None:
        """A replica whose claim has run out can still report a success, but not a failure."""
        state = "delivered" if not error else "failed" if retry_in is None else "pending"
        await self._database.fetch(
            "UPDATE deliveries SET state = %s, error = %s, due_at = now() + make_interval(secs => %s)"
            " WHERE (tenant, id) = (%s, %s) AND (%s OR attempts = %s AND state = 'pending')",
            (state, error, retry_in, delivery.tenant, delivery.id, not error, delivery.attempts),
        )

    async def prune(self) -> None:
        while await self._database.fetch(_PRUNE):
            pass

    async def list_deliveries(self, request: ListDeliveriesRequest) -> ListDeliveriesResponse:
        filters, limit = {name: getattr(request, name) for name in _FILTERS}, request.limit
        conditions = " AND ".join(["tenant = %(tenant)s", *(_FILTERS[name] for name in filters if filters[name])])
        rows = await self._database.fetch(
            f"SELECT * FROM deliveries WHERE {conditions} ORDER BY number DESC LIMIT %(limit)s",
            filters | {"tenant": request.tenant, "limit": limit + 1},
        )
        response = ListDeliveriesResponse()
        response.page.next_page_token = str(rows[limit - 1].number) if len(rows) > limit else ""
        for row in rows[:limit]:
            shown = {name: getattr(row, name) for name in ("id", "app", "run", "state", "attempts", "error")}
            response.page.notifications.add(
                **shown, event=row.facts["status"], occurred_at=row.occurred_at, next_attempt_at=row.due_at
            )
        return response
