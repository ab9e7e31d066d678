"""The tool gateway's SQL edge: the journal of writes, and of denials."""

from collections.abc import Sequence
from typing import Any

from psycopg.types.json import Jsonb

from surerun.v1.effects_pb2 import Denial
from surerun_internal.v1.decisions_pb2 import Conclusion, Intent
from surerun_internal.v1.gateways_pb2 import InvokeRequest, InvokeResponse
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.events.avro import Envelope
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.gateway.refusals import superseded
from surerun_kernel.patience import persist
from surerun_kernel.topics import TOOL_EVENTS
from surerun_tool_gateway.journal import Entry
from surerun_tool_gateway.operations import Operation, Window
from surerun_tool_gateway.policy import Charge


class SqlJournal:
    """See `journal.Journal`. It waits out the database, because an intent without an outcome stalls its run."""

    def __init__(self, database: Database, log: EventLog, holder: str) -> None:
        self._database = database
        self._log = log
        self._holder = holder

    async def find(self, operation: Operation) -> Entry | None:
        query = "SELECT *, is_alive(holder) AS alive FROM effects WHERE (tenant, run, step) = (%s, %s, %s)"
        if (row := await persist(lambda: self._database.first(query, operation))) is None:
            return None
        events = await persist(lambda: self._log.read(entity_of(operation), limit=row.revision))
        intent = next(event for event in reversed(events) if event.envelope["operation"] == "effect.dispatched")
        head = Head(row.revision, row.head)
        entry = Entry(operation, row.tool, head, row.attempt, row.state, Intent.FromString(intent.body or b""))
        if row.state == "dispatched":
            entry.abandoned = not row.alive
        elif row.outcome is not None:
            entry.outcome = InvokeResponse.FromString(row.outcome)
        elif events[-1].body:
            entry.outcome = Conclusion.FromString(events[-1].body).outcome
        return entry

    async def intend(self, tool: str, intent: Intent, charges: Sequence[Charge], after: Entry | None) -> Entry | None:
        request = intent.request
        entry = Entry(
            Operation.of(request), tool, after.head if after else Head(), request.attempt, "dispatched", intent
        )
        change: dict[str, Any] = {"epoch": request.origin.epoch}
        if charges:
            change["extra"] = _asked(charges)
        verdict = await self._append(entry, "effect.dispatched", "", intent.SerializeToString(), change)
        return entry if _admitted(verdict, request, charges) else None

    async def conclude(self, after: Entry, outcome: InvokeResponse, *, keep: bool = False) -> Entry | None:
        entry = after.followed_by(outcome)
        body = Conclusion(outcome=outcome).SerializeToString() if keep else b""
        verdict = await self._append(entry, f"effect.{entry.state}", outcome.failure.code, body, {})
        return entry if verdict == OK else None

    async def resolve(self, after: Entry, conclusion: Conclusion) -> Entry | None:
        entry = after.followed_by(conclusion.outcome)
        verdict = await self._append(entry, "effect.resolved", entry.state, conclusion.SerializeToString(), {})
        return entry if verdict == OK else None

    async def charge(self, request: InvokeRequest, charges: Sequence[Charge]) -> None:
        operation = Operation.of(request)
        change = operation._asdict() | {"state": "charged", "epoch": request.origin.epoch, "extra": _asked(charges)}
        _admitted(await self._log.commit(Write(operation.tenant, change)), request, charges)

    async def doubtful(self, window: Window) -> list[Operation]:
        return await select_window(self._database, "effects", window, "doubtful")

    async def _append(self, entry: Entry, operation: str, code: str, body: bytes, change: dict[str, Any]) -> str:
        """`entry` comes with the head that it follows, and leaves with its own. A kept outcome is in `body` alone."""
        tenant, run, step = entry.operation
        facts = {"run": run, "step": step, "attempt": entry.attempt, "tool": entry.tool}
        entity = entity_of(entry.operation, subject=entry.intent.request.origin.subject if body else None)
        event = self._log.sealer.seal(entity, entry.head, operation, clock.now(), facts | {"code": code}, body)
        head = entry.head = event.head
        change |= facts
        change.update(
            tenant=tenant, state=entry.state, holder=self._holder, revision=head.revision, head=head.hash.hex()
        )
        write = Write(
            tenant, change, (event,), entry.outcome.SerializeToString() if entry.outcome and not body else None
        )
        verdict = await persist(lambda: self._log.commit(write))
        return OK if verdict == "repeat" else verdict

    async def on_run_events(self, envelopes: list[Envelope]) -> None:
        """A result that the run has recorded is not kept a second time.

        Nobody asks again about a write that its run left in flight, so it is marked, in case its replica is lost.
        """
        completed = [envelope for envelope in envelopes if envelope["operation"] == "tool.completed"]
        await self._update("outcome = NULL", completed, ("committed", "not_committed"))
        await self._update("doubtful = state IN ('dispatched', 'unknown')", completed, ("unknown",))

    async def on_runs_ended(self, runs: Sequence[tuple[str, str]]) -> None:
        """Caps are a run's own, and its former owners are fenced, so nothing is counted against these again."""
        await self._database.fetch(
            """
            DELETE FROM charges WHERE ctid = ANY (ARRAY(
                SELECT unnest(ARRAY(SELECT ctid FROM charges WHERE (tenant, run) = (r->>0, r->>1)))
                FROM jsonb_array_elements(%b) r
            ))
            """,
            (Jsonb(runs),),
        )

    async def _update(self, assignment: str, completed: list[Envelope], statuses: tuple[str, ...]) -> None:
        keys = sorted(
            [envelope["tenant_id"], envelope["entity_key"], envelope["payload"]["step"]]
            for envelope in completed
            if envelope["payload"]["commit_status"] in statuses
        )
        if keys:
            await self._database.fetch(
                f"""
                UPDATE effects SET {assignment} WHERE ctid = ANY (ARRAY(
                    SELECT (SELECT ctid FROM effects WHERE (tenant, run, step) = (k->>0, k->>1, (k->2)::integer))
                    FROM jsonb_array_elements(%b) k
                ))
                """,
                (Jsonb(keys),),
            )


class SqlDenials:
    """See `denials.DenialStore`."""

    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log

    async def add(self, request: InvokeRequest, denial: Denial) -> None:
        operation = Operation.of(request)
        entity = entity_of(operation, "/denial", request.origin.subject)
        payload = {"run": denial.run, "step": denial.step, "attempt": request.attempt, "tool": denial.tool}
        payload["code"] = denial.code
        head = Head()
        while True:
            body = denial.SerializeToString()
            event = self._log.sealer.seal(entity, head, "authorization.denied", clock.now(), payload, body)
            change = operation._asdict() | {"state": "denied", "revision": event.head.revision}
            if await self._log.commit(Write(operation.tenant, change, (event,))) == OK:
                return
            head = (await self._log.read(entity, largest_body=0))[-1].head

    async def last(self, operation: Operation) -> Denial | None:
        events = await self._log.read(entity_of(operation, "/denial"))
        if events and events[-1].body is None:
            payload = events[-1].envelope["payload"]
            return Denial(run=operation.run, step=operation.step, tool=payload["tool"], code=payload["code"])
        return Denial.FromString(events[-1].body or b"") if events else None

    async def select(self, window: Window) -> list[Operation]:
        return await select_window(self._database, "denials", window)


def entity_of(operation: Operation, suffix: str = "", subject: str | None = None) -> Entity:
    return Entity(TOOL_EVENTS, operation.tenant, operation.key + suffix, operation.run, subject)


async def select_window(
    database: Database, table: str, window: Window, condition: str = "true", **params: object
) -> list[Operation]:
    of_run = "AND run = %(only)s" if window.run else ""
    rows = await database.fetch(
        f"SELECT tenant, run, step FROM {table} WHERE tenant = %(tenant)s AND (run, step) > (%(run)s, %(step)s)"
        f" {of_run} AND {condition} ORDER BY run, step LIMIT %(limit)s",
        {**window.after._asdict(), "only": window.run, "limit": window.limit, **params},
    )
    return [Operation(*row) for row in rows]


def _asked(charges: Sequence[Charge]) -> list[dict[str, str]]:
    return [{"cap": charge.key, "amount": str(charge.amount), "most": str(charge.cap.limit)} for charge in charges]


def _admitted(verdict: str, request: InvokeRequest, charges: Sequence[Charge]) -> bool:
    if verdict == OK:
        return True
    if verdict == "fenced":
        raise superseded(request.origin.run, request.origin.epoch)
    if verdict.startswith("capped:"):
        raise next(charge.refusal() for charge in charges if verdict == f"capped:{charge.key}")
    return False
