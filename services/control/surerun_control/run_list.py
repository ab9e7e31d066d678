"""The read model behind lists of runs. It follows the run-events topic, so it may lag by a moment."""

from typing import Any

from psycopg.types.json import Jsonb

from surerun.v1.runs_pb2 import ListRunsRequest, ListRunsResponse, Run, RunStatus, Usage
from surerun_kernel.database import Database
from surerun_kernel.errors import Invalid
from surerun_kernel.events.avro import Envelope
from surerun_kernel.identity import Caller
from surerun_kernel.statuses import ENDED, STATUS_NAMES, STATUS_NUMBERS

_LARGEST_PAGE = 1000

# Each event describes the run after it, so the highest revision wins, and repeats and reordering do no harm.
_RECORD = """
    WITH arrived AS (
        SELECT * FROM jsonb_to_recordset(%b) AS (
            tenant text, run text, revision integer, revisions integer[], status text, code text, next_step integer,
            input_tokens bigint, output_tokens bigint, cost_usd text, pending_usd text, updated_at bigint
        )
    ), recorded AS (
        DELETE FROM unrecorded WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM unrecorded WHERE (tenant, run) = (arrived.tenant, arrived.run)) FROM arrived
        ))
    )
    INSERT INTO run_states AS s
        (tenant, run, revision, status, code, next_step, input_tokens, output_tokens, cost_usd, pending_usd,
         updated_at, seen)
    SELECT tenant, run, revision, status, code, next_step, input_tokens, output_tokens, cost_usd, pending_usd,
        updated_at, (SELECT range_agg(int4range(r, r + 1)) FROM unnest(revisions) r)
    FROM arrived
    ON CONFLICT (tenant, run) DO UPDATE SET seen = s.seen + excluded.seen,
        (revision, status, code, next_step, input_tokens, output_tokens, cost_usd, pending_usd, updated_at) = (
            SELECT revision, status, code, next_step, input_tokens, output_tokens, cost_usd, pending_usd, updated_at
            FROM (SELECT s.* UNION ALL SELECT excluded.*) either ORDER BY revision DESC LIMIT 1
        )
"""

_LIST = """
    SELECT r.*, s.status, s.code, s.next_step, s.input_tokens, s.output_tokens, s.cost_usd, s.pending_usd, s.updated_at,
        coalesce(s.seen <> int4multirange(int4range(1, s.revision + 1)), false)
            OR EXISTS (SELECT FROM quarantine WHERE key = r.tenant || '/' || r.run) AS degraded
    FROM runs r LEFT JOIN run_states s USING (tenant, run)
    WHERE r.tenant = %(tenant)s AND {conditions} ORDER BY r.run DESC LIMIT %(limit)s
"""
_CONDITIONS = {
    "subject": "(r.subject = %(subject)s OR r.actor = %(subject)s AND r.actor <> r.subject)",
    "thread": "r.thread = %(thread)s",
    "app": "r.app = %(app)s",
    "status": "coalesce(s.status, 'queued') = %(status)s",
    "before": "r.run < %(before)s",
}


class RunList:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def on_run_events(self, envelopes: list[Envelope]) -> None:
        runs: dict[tuple[str, str], dict[int, Envelope]] = {}
        for envelope in envelopes:
            runs.setdefault((envelope["tenant_id"], envelope["entity_key"]), {})[envelope["revision"]] = envelope
        await self._database.fetch(_RECORD, (Jsonb([_state(runs[key]) for key in sorted(runs)]),))

    async def status(self, tenant: str, run: str) -> RunStatus.ValueType:
        row = await self._database.first("SELECT status FROM run_states WHERE (tenant, run) = (%s, %s)", (tenant, run))
        return STATUS_NUMBERS[row.status if row else "queued"]

    async def list_runs(self, request: ListRunsRequest, caller: Caller) -> ListRunsResponse:
        caller.require_tenant()
        if request.limit > _LARGEST_PAGE:
            raise Invalid(f"`limit` is at most {_LARGEST_PAGE}. Follow `next_page_token` for more.")
        if request.status not in STATUS_NAMES:
            raise Invalid(f"{request.status} is not a run status.")
        limit = request.limit or 50
        filters = {
            "subject": "" if caller.has("runs") else caller.subject,
            "app": request.app,
            "thread": request.thread,
            "status": request.status and STATUS_NAMES[request.status],
            "before": request.page_token,
        }
        conditions = " AND ".join(_CONDITIONS[name] for name, value in filters.items() if value) or "true"
        params = {**filters, "tenant": caller.tenant, "limit": limit + 1}
        rows = await self._database.fetch(_LIST.format(conditions=conditions), params)
        next_page = rows[limit - 1].run if len(rows) > limit else ""
        return ListRunsResponse(runs=map(_run, rows[:limit]), next_page_token=next_page)


def _state(events: dict[int, Envelope]) -> dict[str, Any]:
    last = events[max(events)]
    payload = last["payload"]
    return {
        "tenant": last["tenant_id"],
        "run": last["entity_key"],
        "revision": last["revision"],
        "revisions": list(events),
        "status": payload["status"],
        "code": payload["code"],
        "next_step": payload["next_step"],
        "input_tokens": payload["total_input_tokens"],
        "output_tokens": payload["total_output_tokens"],
        "cost_usd": payload["total_cost_usd"],
        "pending_usd": payload["total_pending_usd"],
        "updated_at": last["occurred_at"],
    }


def _run(row: Any) -> Run:
    run = Run(
        id=row.run,
        app=row.app,
        release=row.release,
        subject=row.subject,
        actor=row.actor,
        thread=row.thread,
        forked_from=row.forked_from,
        status=STATUS_NUMBERS[row.status or "queued"],
        next_step=row.next_step or 1,
        usage=Usage(
            input_tokens=row.input_tokens,
            output_tokens=row.output_tokens,
            cost_usd=row.cost_usd or "0",
            pending_usd=row.pending_usd or "0",
        ),
        stop_reason=row.code if row.status in ENDED else "",
        degraded=row.degraded,
    )
    run.created_at.FromMicroseconds(row.admitted_at)
    run.updated_at.FromMicroseconds(row.updated_at or row.admitted_at)
    return run
