"""Starting the runs of schedules.

A tick is its run's idempotency key, so it has one run whichever replicas deal with it and wherever they crash.
Claiming a schedule only keeps them from doing the same work twice.
"""

import asyncio
import logging
from dataclasses import replace
from datetime import datetime
from typing import Any

from surerun import jsonform
from surerun.v1.runs_pb2 import GetRunRequest, SubmitRunRequest
from surerun.v1.schedules_pb2 import ListSchedulesRequest, ListSchedulesResponse
from surerun_control.changes import TenantChange
from surerun_control.keys import Keys
from surerun_control.runs import Runs
from surerun_kernel.database import Database
from surerun_kernel.definitions.schedules import Schedule
from surerun_kernel.errors import SurerunError, Unauthenticated, Unavailable
from surerun_kernel.identity import Caller
from surerun_kernel.statuses import ENDED, STATUS_NAMES

logger = logging.getLogger(__name__)

_BATCH = 100
_REVOKED = "The key that applied this schedule has been revoked. Apply the schedule again with another key."
_CLAIM = f"""
    UPDATE schedules s SET look_at = now() + interval '15 seconds' FROM definitions d
    WHERE s.ctid = ANY (ARRAY(
        SELECT ctid FROM schedules WHERE look_at <= now() ORDER BY look_at LIMIT {_BATCH} FOR UPDATE SKIP LOCKED
    )) AND (d.tenant, d.kind, d.name) = (s.tenant, s.kind, s.name)
    RETURNING s.*, d.spec, d.key_id, now()
"""


async def arm(change: TenantChange, schedule: Schedule) -> None:
    """Part of applying it. A tick that is due stays due, unless the change moves the ticks or pauses them."""
    (row,) = await change.fetch("SELECT now()")
    due = None if schedule.paused else next(schedule.ticks(row.now), None)
    await change.fetch(
        """
        INSERT INTO schedules AS s (tenant, name, timing, due_at, look_at) VALUES (%s, %s, %s, %s, %s)
        ON CONFLICT (tenant, name) DO UPDATE SET timing = excluded.timing, due_at = excluded.due_at,
            look_at = excluded.look_at, last_error = ''
        WHERE s.timing <> excluded.timing OR s.due_at IS NULL OR excluded.due_at IS NULL
        """,
        (change.tenant, schedule.name, f"{schedule.app} {schedule.timezone} {schedule.cron}", due, due),
    )


class Schedules:
    def __init__(self, database: Database, keys: Keys, runs: Runs) -> None:
        self._database = database
        self._keys = keys
        self._runs = runs

    async def start_due(self) -> None:
        while True:
            claimed = await self._database.fetch(_CLAIM)
            await asyncio.gather(*map(self._deal_with, claimed))
            if len(claimed) < _BATCH:
                return

    async def _deal_with(self, row: Any) -> None:
        """A failure leaves the tick due, for whichever replica looks once the claim has run out."""
        try:
            schedule = Schedule.model_validate_json(row.spec)
            tick = schedule.tick_to_run(row.due_at, row.now)
            run, error = await self._start(row, schedule, tick)
            await self._database.fetch(
                """
                UPDATE schedules SET due_at = %(next)s, look_at = %(next)s, last_tick = %(tick)s,
                    last_run = coalesce(nullif(%(run)s, ''), last_run), last_error = %(error)s
                WHERE (tenant, name, salt, timing, due_at) = (%(tenant)s, %(name)s, %(salt)s, %(timing)s, %(due_at)s)
                """,
                row._asdict()
                | {"next": next(schedule.ticks(row.now), None), "tick": tick or row.due_at, "run": run, "error": error},
            )
        except Unavailable as error:
            logger.warning("the schedule %s/%s is waiting: %s", row.tenant, row.name, error)
        except Exception:
            logger.exception("the schedule %s/%s failed", row.tenant, row.name)

    async def _start(self, row: Any, schedule: Schedule, tick: datetime | None) -> tuple[str, str]:
        """The schedule's latest run, and why the tick has none."""
        prefix = f"schedule/{row.salt}/"
        latest = await self._database.first(
            "SELECT run, idempotency_key FROM runs WHERE (tenant, app) = (%s, %s)"
            " AND idempotency_key BETWEEN %s AND %s ORDER BY idempotency_key DESC LIMIT 1",
            (row.tenant, schedule.app, prefix, f"{prefix}~"),
        )
        previous = latest.run if latest else ""
        if tick is None:
            return previous, "Missed: Surerun was down for longer than `catch_up`."
        key = f"{prefix}{tick:%Y-%m-%dT%H:%M:%S}"
        if latest and latest.idempotency_key >= key:
            return previous, ""
        try:
            caller = await self._keys.holder(row.tenant, row.key_id)
            if previous and schedule.overlap == "skip" and not await self._has_ended(previous, caller):
                return previous, f"Skipped: the run {previous} had not ended."
            return (await self._runs.submit_run(_request(schedule, key), caller)).id, ""
        except Unavailable:
            raise
        except Unauthenticated:
            return previous, "Not started: its key had been revoked."
        except SurerunError as error:
            return previous, f"Not started: {error}"

    async def _has_ended(self, run: str, caller: Caller) -> bool:
        """The run may be from a time when another subject held the schedule."""
        response = await self._runs.get_run(GetRunRequest(id=run), replace(caller, scopes=frozenset({"runs"})))
        return STATUS_NAMES[response.run.status] in ENDED

    async def list_schedules(self, _: ListSchedulesRequest, caller: Caller) -> ListSchedulesResponse:
        caller.require("apply")
        rows = await self._database.fetch(
            "SELECT s.*, d.spec, d.key_id, k.revoked FROM schedules s JOIN definitions d USING (tenant, kind, name)"
            " JOIN keys k ON (k.tenant, k.id) = (d.tenant, d.key_id) WHERE s.tenant = %s ORDER BY name",
            (caller.tenant,),
        )
        response = ListSchedulesResponse()
        for row in rows:
            schedule = Schedule.model_validate_json(row.spec)
            response.schedules.add(
                **schedule.model_dump(include={"name", "app", "cron", "timezone"}),
                state="revoked" if row.revoked else "paused" if schedule.paused else "active",
                key_id=row.key_id,
                next_tick=None if row.revoked else row.due_at,
                last_tick=row.last_tick,
                last_run=row.last_run,
                error=_REVOKED if row.revoked else row.last_error,
            )
        return response


def _request(schedule: Schedule, key: str) -> SubmitRunRequest:
    return SubmitRunRequest(
        app=schedule.app,
        input=jsonform.to_content(schedule.input),
        idempotency_key=key,
        deadline=f"{schedule.deadline:.6f}" if schedule.deadline else "",
        thread=schedule.thread,
    )
