"""The tool gateway's own core, between a run and the simulated backend, with the faults of the gateway itself."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from surerun import jsonform
from surerun.v1.approvals_pb2 import ApprovalStatus
from surerun_harness.faults import Boundary, FaultSpec
from surerun_harness.record import ApprovalDecision
from surerun_harness.rig.authorization import WatchedDecisions
from surerun_harness.rig.backend import SimulatedBackend
from surerun_harness.rig.recorder import Recorder, delay_of
from surerun_internal.v1.decisions_pb2 import ApprovalRecord, Intent
from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_NOT_STARTED, InvokeRequest, InvokeResponse
from surerun_kernel.authority import Authority
from surerun_kernel.errors import Unavailable
from surerun_kernel.events.head import Head
from surerun_tool_gateway.approvals import Kept
from surerun_tool_gateway.journal import Entry
from surerun_tool_gateway.memory import Memory, MemoryApprovals, MemoryJournal
from surerun_tool_gateway.operations import Operation
from surerun_tool_gateway.pipeline import Pipeline
from surerun_tool_gateway.policy import Authorize, Charge

AtIntent = Callable[[InvokeRequest, Boundary], Awaitable[None]]


async def outage(fault: FaultSpec) -> Unavailable:
    """However a service fails, its caller's transport reports the same thing, only sooner or later."""
    if fault.effect == "timeout":
        await asyncio.sleep(delay_of(fault))
    return Unavailable(f"The {fault.target} failed: {fault.effect}.")


class ToolGateway:
    def __init__(
        self,
        recorder: Recorder,
        authority: Authority,
        memory: Memory,
        backend: SimulatedBackend,
        at_intent: AtIntent,
        bypass: Authorize | None,
    ) -> None:
        self.recorder = recorder
        self.memory = memory
        self.at_intent = at_intent
        self.replicas: list[Pipeline] = []
        """Only the last is alive."""
        self._authority = authority
        self._backend = backend
        self._decisions = WatchedDecisions(recorder, memory.stores().denials, bypass)
        self._stores = replace(memory.stores(), approvals=_Approvals(recorder, memory), denials=self._decisions)
        self.start_replica()

    def start_replica(self) -> None:
        self.memory.lost.add(str(len(self.replicas) - 1))
        stores = replace(self._stores, journal=_Journal(self, str(len(self.replicas))))
        clock, authorize = self.recorder.clock, self._decisions.authorize
        self.replicas.append(Pipeline(self._authority, stores, self._backend, clock, authorize))

    async def invoke(self, request: InvokeRequest) -> InvokeResponse:
        """An outage spares the calls that close a run, so one that is `always` lasts until the run gives up."""
        recorder, pipeline = self.recorder, self.replicas[-1]
        if request.closing:
            return await pipeline.invoke(request)
        notes = recorder.attempt(request)
        fault = recorder.strike("gateway", notes.action_id, request.tool)
        if fault and fault.phase == "before_dispatch":
            raise await outage(fault)
        notes.loses_gateway = bool(fault and fault.phase == "after_dispatch_before_commit")
        response = await pipeline.invoke(request)
        if fault:
            raise await outage(fault)
        refused_before = notes.response and notes.response.commit_status == COMMIT_STATUS_NOT_STARTED
        notes.response, notes.ended_ms = response, recorder.now_ms()
        refused = response.commit_status == COMMIT_STATUS_NOT_STARTED and not refused_before
        if refused and (call := recorder.calls.get(notes.action_id)) and recorder.setup.effect(call.tool) == "write":
            recorder.note_write(notes, call.tool, request.arguments, "not_started", recorder.business.hash)
        return response


class _Journal(MemoryJournal):
    def __init__(self, gateway: ToolGateway, replica: str) -> None:
        super().__init__(gateway.memory, replica)
        self._gateway = gateway

    async def intend(self, tool: str, intent: Intent, charges: Sequence[Charge], after: Entry | None) -> Entry | None:
        gateway = self._gateway
        await gateway.at_intent(intent.request, "before_intent_commit")
        if entry := await super().intend(tool, intent, charges, after):
            if gateway.recorder.attempt(intent.request).loses_gateway:
                gateway.start_replica()
                raise Unavailable("The tool gateway died with the intent in its journal.")
            await gateway.at_intent(intent.request, "after_intent_commit")
        return entry


class _Approvals(MemoryApprovals):
    def __init__(self, recorder: Recorder, memory: Memory) -> None:
        super().__init__(memory)
        self._recorder = recorder

    async def save(self, operation: Operation, record: ApprovalRecord, after: Head) -> Kept | None:
        recorder, approval = self._recorder, record.approval
        if not after.revision and (fault := recorder.strike("approval_service", operation.key, approval.tool)):
            raise await outage(fault)
        if kept := await super().save(operation, record, after):
            arguments = approval.edited_arguments if approval.HasField("edited_arguments") else approval.arguments
            recorder.approvals[operation.key] = ApprovalDecision(
                id=approval.id,
                sequence=recorder.next(),
                action_id=operation.key,
                tool=approval.tool,
                arguments_json=arguments.json,
                status=cast(Any, jsonform.enum_names(ApprovalStatus.DESCRIPTOR)[approval.status]),
                approver=approval.decided_by,
                reason=approval.decision_reason,
            )
        return kept
