"""The SQL edge of approvals. The table finds them, and what they say is in their events' bodies, to be erasable."""

from collections.abc import Sequence

from psycopg.types.json import Jsonb

from surerun.v1.approvals_pb2 import APPROVAL_STATUS_PENDING, ApprovalStatus
from surerun_internal.v1.decisions_pb2 import ApprovalRecord
from surerun_kernel import clock
from surerun_kernel.database import Database
from surerun_kernel.events.head import Head
from surerun_kernel.events.log import OK, EventLog, Write
from surerun_kernel.gateway.refusals import superseded
from surerun_tool_gateway.approvals import SUFFIX, Kept, approval_id, event_name
from surerun_tool_gateway.operations import Operation, Window
from surerun_tool_gateway.store import entity_of, select_window

_STATUS_NOW = "CASE WHEN state = 'approval.requested' AND expires_at <= %(now)s THEN 'approval.expired' ELSE state END"


class SqlApprovals:
    """See `approvals.ApprovalStore`."""

    def __init__(self, database: Database, log: EventLog) -> None:
        self._database = database
        self._log = log

    async def find(self, operation: Operation) -> Kept | None:
        events = await self._log.read(entity_of(operation, SUFFIX))
        if not events:
            return None
        last = events[-1]
        if last.body is not None:
            return Kept(ApprovalRecord.FromString(last.body), last.head)
        # An erased approval has no digest and no time left, so it allows nothing.
        record = ApprovalRecord()
        approval = record.approval
        approval.id, approval.run, approval.step = approval_id(operation), operation.run, operation.step
        approval.tool = last.envelope["payload"]["tool"]
        approval.status = next(s for s in ApprovalStatus.values() if s and event_name(s) == last.envelope["operation"])
        return Kept(record, last.head)

    async def save(self, operation: Operation, record: ApprovalRecord, after: Head) -> Kept | None:
        tenant, run, step = operation
        approval, origin, state = record.approval, record.request.origin, event_name(record.approval.status)
        payload = {"run": run, "step": step, "attempt": record.request.attempt, "tool": approval.tool, "code": ""}
        entity = entity_of(operation, SUFFIX, origin.subject)
        event = self._log.sealer.seal(entity, after, state, clock.now(), payload, record.SerializeToString())
        change = {
            "tenant": tenant,
            "run": run,
            "step": step,
            "state": state,
            "revision": event.head.revision,
            "epoch": None if after.revision else origin.epoch,
            "extra": {"expires_at": approval.expires_at.ToMicroseconds()},
        }
        verdict = await self._log.commit(Write(tenant, change, (event,)))
        if verdict == "fenced":
            raise superseded(run, origin.epoch)
        return Kept(record, event.head) if verdict == OK else None

    async def select(self, window: Window, status: ApprovalStatus.ValueType, now: int) -> list[Operation]:
        if not status:
            return await select_window(self._database, "approvals", window)
        # Said outright, so that the inbox is read from its own small index.
        pending = " AND state = 'approval.requested'" if status == APPROVAL_STATUS_PENDING else ""
        condition = f"{_STATUS_NOW} = %(state)s{pending}"
        return await select_window(self._database, "approvals", window, condition, now=now, state=event_name(status))

    async def pending_in(self, runs: Sequence[tuple[str, str]]) -> list[Operation]:
        rows = await self._database.fetch(
            "SELECT found.* FROM jsonb_array_elements(%b) k, LATERAL (SELECT tenant, run, step FROM approvals"
            " WHERE (tenant, run) = (k->>0, k->>1) AND state = 'approval.requested' OFFSET 0) found",
            (Jsonb(runs),),
        )
        return [Operation(*row) for row in rows]
