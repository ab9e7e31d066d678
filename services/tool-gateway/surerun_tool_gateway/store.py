"""The tool gateway's SQL edge: the effect journal."""

from psycopg.types.json import Jsonb

from surerun_internal.v1.gateways_pb2 import CommitStatus, InvokeRequest, InvokeResponse
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.events.avro import Envelope
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.gateway.fences import superseded
from surerun_kernel.patience import persist
from surerun_kernel.topics import TOOL_EVENTS
from surerun_tool_gateway.effects import Entry, Operation


class SqlJournal:
    """See `effects.Journal`. It waits out the database, because an intent without an outcome stalls its run."""

    def __init__(self, database: Database, log: EventLog, holder: str) -> None:
        self._database = database
        self._log = log
        self._holder = holder

    async def find(self, operation: Operation) -> Entry | None:
        query = "SELECT *, is_alive(holder) AS alive FROM effects WHERE (tenant, run, step) = (%s, %s, %s)"
        if (row := await persist(lambda: self._database.first(query, operation))) is None:
            return None
        dispatched = row.state == "dispatched"
        outcome = None if row.outcome is None else InvokeResponse.FromString(row.outcome)
        head = Head(row.revision, row.head)
        return Entry(operation, row.tool, head, row.attempt, dispatched, dispatched and not row.alive, outcome)

    async def intend(self, request: InvokeRequest, after: Entry | None) -> Entry | None:
        origin = request.origin
        operation = Operation(origin.tenant, origin.run, request.step)
        entry = Entry(operation, request.tool, after.head if after else Head(), request.attempt, dispatched=True)
        return await self._append(entry, "dispatched", request.arguments.encode(), origin.subject, origin.epoch)

    async def conclude(self, after: Entry, outcome: InvokeResponse) -> Entry | None:
        entry = Entry(after.operation, after.tool, after.head, after.attempt, dispatched=False, outcome=outcome)
        return await self._append(
            entry, CommitStatus.Name(outcome.commit_status).removeprefix("COMMIT_STATUS_").lower()
        )

    async def _append(
        self, entry: Entry, state: str, body: bytes = b"", subject: str | None = None, epoch: int | None = None
    ) -> Entry | None:
        """`entry` comes with the head that it follows, and leaves with its own."""
        tenant, run, step = entry.operation
        facts = {"run": run, "step": step, "attempt": entry.attempt, "tool": entry.tool}
        payload = facts | {"code": entry.outcome.failure.code if entry.outcome else ""}
        entity = Entity(TOOL_EVENTS, tenant, entry.operation.key, run, subject)
        event = self._log.sealer.seal(entity, entry.head, f"effect.{state}", clock.now(), payload, body)
        entry.head = event.head
        change = facts | {
            "tenant": tenant,
            "state": state,
            "holder": self._holder,
            "revision": entry.head.revision,
            "head": entry.head.hash.hex(),
            "epoch": epoch,
        }
        write = Write(tenant, change, (event,), entry.outcome.SerializeToString() if entry.outcome else None)
        verdict = await persist(lambda: self._log.commit(write))
        if verdict == "fenced":
            raise superseded(run, epoch or 0)
        return entry if verdict in (OK, "repeat") else None

    async def on_run_events(self, envelopes: list[Envelope]) -> None:
        """A result that the run has recorded is not kept a second time."""
        recorded = sorted(
            [envelope["tenant_id"], envelope["entity_key"], envelope["payload"]["step"]]
            for envelope in envelopes
            if envelope["operation"] == "tool.completed"
            and envelope["payload"]["commit_status"] in ("committed", "not_committed")
        )
        if recorded:
            await self._database.fetch(
                """
                UPDATE effects SET outcome = NULL WHERE ctid = ANY (ARRAY(
                    SELECT (SELECT ctid FROM effects WHERE (tenant, run, step) = (k->>0, k->>1, (k->2)::integer))
                    FROM jsonb_array_elements(%b) k
                ))
                """,
                (Jsonb(recorded),),
            )
