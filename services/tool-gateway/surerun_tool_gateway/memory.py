"""The gateway's stores in memory, for running its core with no database. They keep the SQL stores' contracts."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from surerun.v1.approvals_pb2 import APPROVAL_STATUS_EXPIRED, APPROVAL_STATUS_PENDING, ApprovalStatus
from surerun.v1.effects_pb2 import Denial
from surerun_internal.v1.decisions_pb2 import ApprovalRecord, Conclusion, Intent
from surerun_internal.v1.gateways_pb2 import (
    InvokeRequest,
    InvokeResponse,
    Origin,
    RaiseFenceRequest,
    RaiseFenceResponse,
)
from surerun_kernel.events.head import Head
from surerun_kernel.gateway.refusals import superseded
from surerun_tool_gateway.approvals import SUFFIX, Kept, event_name
from surerun_tool_gateway.journal import Entry
from surerun_tool_gateway.operations import Operation, Window
from surerun_tool_gateway.pipeline import Stores
from surerun_tool_gateway.policy import Charge

_OPEN = ("dispatched", "unknown")


class ToolEvent(NamedTuple):
    """What the topic would carry."""

    call: Operation
    entity: str
    revision: int
    operation: str
    tool: str
    code: str = ""


class Memory:
    """What the replicas of a gateway share. `on_event` stands in for the bus."""

    def __init__(self, on_event: Callable[[ToolEvent], None] = lambda _: None) -> None:
        self.events: list[ToolEvent] = []
        self.lost: set[str] = set()
        """The replicas whose lease has lapsed."""
        self.entries: dict[Operation, tuple[Entry, str]] = {}
        """Each with the replica that wrote it."""
        self.doubted: set[Operation] = set()
        self.charges: dict[tuple[str, str], dict[int, dict[str, Decimal]]] = {}
        self._fences: dict[tuple[str, str], int] = {}
        self._approvals = MemoryApprovals(self)
        self._denials = MemoryDenials(self)
        self._on_event = on_event

    def stores(self, replica: str = "replica") -> Stores:
        return Stores(MemoryJournal(self, replica), self._approvals, self._denials, self.check_fence)

    async def raise_fence(self, request: RaiseFenceRequest) -> RaiseFenceResponse:
        run = request.tenant, request.run
        self._fences[run] = max(self._fences.get(run, 0), request.epoch)
        return RaiseFenceResponse()

    async def check_fence(self, origin: Origin) -> None:
        if self._fences.get((origin.tenant, origin.run), 0) > origin.epoch:
            raise superseded(origin.run, origin.epoch)

    def on_recorded_as_unknown(self, operation: Operation) -> None:
        self.doubted.add(operation)

    def publish(self, event: ToolEvent) -> None:
        self.events.append(event)
        self._on_event(event)


class MemoryJournal:
    """See `journal.Journal`. It keeps every outcome."""

    def __init__(self, memory: Memory, replica: str) -> None:
        self._memory = memory
        self._replica = replica

    async def find(self, operation: Operation) -> Entry | None:
        if operation not in self._memory.entries:
            return None
        kept, replica = self._memory.entries[operation]
        entry = _copied(kept)
        entry.abandoned = entry.state == "dispatched" and replica in self._memory.lost
        return entry

    async def intend(self, tool: str, intent: Intent, charges: Sequence[Charge], after: Entry | None) -> Entry | None:
        request = intent.request
        await self._memory.check_fence(request.origin)
        entry = Entry(
            Operation.of(request), tool, after.head if after else Head(), request.attempt, "dispatched", intent
        )
        if self._follows(entry):
            await self.charge(request, charges)
        return self._append(entry, "effect.dispatched", "")

    async def conclude(self, after: Entry, outcome: InvokeResponse, *, keep: bool = False) -> Entry | None:
        entry = after.followed_by(outcome)
        return self._append(entry, f"effect.{entry.state}", outcome.failure.code)

    async def resolve(self, after: Entry, conclusion: Conclusion) -> Entry | None:
        entry = after.followed_by(conclusion.outcome)
        return self._append(entry, "effect.resolved", entry.state)

    async def charge(self, request: InvokeRequest, charges: Sequence[Charge]) -> None:
        await self._memory.check_fence(request.origin)
        steps = self._memory.charges.setdefault((request.origin.tenant, request.origin.run), {})
        for charge in charges:
            others = [amounts.get(charge.key, Decimal(0)) for step, amounts in steps.items() if step != request.step]
            if sum(map(Fraction, [*others, charge.amount])) > charge.cap.limit:
                raise charge.refusal()
        steps.setdefault(request.step, {}).update({charge.key: charge.amount for charge in charges})

    async def doubtful(self, window: Window) -> list[Operation]:
        entries = self._memory.entries
        return _within(window, (o for o in self._memory.doubted if o in entries and entries[o][0].state in _OPEN))

    def _follows(self, entry: Entry) -> bool:
        last = self._memory.entries.get(entry.operation)
        return entry.head.revision == (last[0].head.revision if last else 0)

    def _append(self, entry: Entry, name: str, code: str) -> Entry | None:
        if not self._follows(entry):
            return None
        memory, operation = self._memory, entry.operation
        entry.head = Head(entry.head.revision + 1)
        memory.entries[operation] = _copied(entry), self._replica
        if entry.state == "unknown":
            memory.doubted.add(operation)
        elif entry.state != "dispatched":
            memory.doubted.discard(operation)
            if entry.state != "committed":
                memory.charges.get((operation.tenant, operation.run), {}).pop(operation.step, None)
        memory.publish(ToolEvent(operation, operation.key, entry.head.revision, name, entry.tool, code))
        return entry


class MemoryApprovals:
    """See `approvals.ApprovalStore`."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._kept: dict[Operation, Kept] = {}

    async def find(self, operation: Operation) -> Kept | None:
        return deepcopy(self._kept.get(operation))

    async def save(self, operation: Operation, record: ApprovalRecord, after: Head) -> Kept | None:
        if not after.revision:
            await self._memory.check_fence(record.request.origin)
        if after != (self._kept[operation].head if operation in self._kept else Head()):
            return None
        kept = Kept(record, Head(after.revision + 1))
        self._kept[operation] = deepcopy(kept)
        name, tool = event_name(record.approval.status), record.approval.tool
        self._memory.publish(ToolEvent(operation, operation.key + SUFFIX, kept.head.revision, name, tool))
        return kept

    async def select(self, window: Window, status: ApprovalStatus.ValueType, now: int) -> list[Operation]:
        def matches(operation: Operation) -> bool:
            approval = self._kept[operation].record.approval
            lapsed = approval.status == APPROVAL_STATUS_PENDING and approval.expires_at.ToMicroseconds() <= now
            return not status or status == (APPROVAL_STATUS_EXPIRED if lapsed else approval.status)

        return _within(window, filter(matches, self._kept))

    async def pending_in(self, runs: Sequence[tuple[str, str]]) -> list[Operation]:
        pending = (o for o, kept in self._kept.items() if kept.record.approval.status == APPROVAL_STATUS_PENDING)
        return [operation for operation in pending if operation[:2] in runs]


class MemoryDenials:
    """See `denials.DenialStore`."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._denials: dict[Operation, list[Denial]] = {}

    async def add(self, request: InvokeRequest, denial: Denial) -> None:
        operation = Operation.of(request)
        self._denials.setdefault(operation, []).append(denial)
        entity, revision = f"{operation.key}/denial", len(self._denials[operation])
        self._memory.publish(ToolEvent(operation, entity, revision, "authorization.denied", denial.tool, denial.code))

    async def last(self, operation: Operation) -> Denial | None:
        return self._denials[operation][-1] if operation in self._denials else None

    async def select(self, window: Window) -> list[Operation]:
        return _within(window, self._denials)


def _copied(entry: Entry) -> Entry:
    return replace(entry, intent=deepcopy(entry.intent), outcome=deepcopy(entry.outcome))


def _within(window: Window, operations: Iterable[Operation]) -> list[Operation]:
    after = window.after
    found = (o for o in operations if o.tenant == after.tenant and o > after and window.run in ("", o.run))
    return sorted(found)[: window.limit]
