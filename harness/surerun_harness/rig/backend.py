"""Stands where the HTTP and MCP backends do: it carries out calls in the world, through the network's faults."""

import asyncio
from dataclasses import replace

import orjson

from surerun import jsonform
from surerun_harness.faults import FaultSpec
from surerun_harness.record import DeliveryStatus, parsed
from surerun_harness.rig import authorization
from surerun_harness.rig.business import Outcome, Request
from surerun_harness.rig.memories import Memories
from surerun_harness.rig.recorder import AttemptNotes, Recorder, delay_of
from surerun_harness.script import FixtureMismatch
from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_UNKNOWN,
    InvokeResponse,
)
from surerun_kernel.gateway.scrubbing import Scrubber
from surerun_tool_gateway.backends.abstract import Dispatch, answered, failed

_NO_SECRETS = Scrubber(())
_AFTER_COMMIT = ("after_commit_before_ack", "response_delivery")
_DELIVERY: dict[str, DeliveryStatus] = {
    "timeout": "timeout",
    "malformed": "malformed",
    "error": "error",
    "reset": "error",
    "dns": "error",
}
"""The effects that keep the answer from the gateway."""
_TOO_LATE = FaultSpec.model_construct(target="transport", effect="timeout", phase="after_dispatch_before_commit")


class SimulatedBackend:
    """See the tool gateway's `Backend`."""

    def __init__(self, recorder: Recorder, memories: Memories) -> None:
        self._recorder = recorder
        self._memories = memories
        self.stragglers: list[asyncio.Task[None]] = []
        """Requests that are still on their way, after the gateway has given up on them."""

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        recorder, tool = self._recorder, dispatch.spec.name
        notes = recorder.attempt(dispatch.request)
        is_the_agents = dispatch.operation_key == notes.action_id
        if not is_the_agents and tool != dispatch.request.tool:
            notes = replace(notes)  # a read for a policy says nothing of the call that the policy is about
        elif is_the_agents:
            authorization.note_dispatch(recorder, notes, dispatch)
        notes.truth = "unknown" if dispatch.spec.effect == "write" else "not_applicable"
        fault = recorder.strike("tool", notes.action_id, tool) or recorder.strike("transport", notes.action_id, tool)
        notes.delivery = _DELIVERY.get(fault.effect, "delivered") if fault else "delivered"
        response = await self._exchange(dispatch, notes, fault)
        if is_the_agents and recorder.scenario.controls.interference:
            recorder.interfere(tool)
        return response

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        recorder = self._recorder
        if (result := recorder.business.look_up(dispatch.spec.name, dispatch.operation_key)) is None:
            return None
        attempts = recorder.calls[dispatch.operation_key].attempts
        attempts[max(attempts)].reconciled = True
        recorder.check_invariants()
        return _success(dispatch, result)

    async def _exchange(self, dispatch: Dispatch, notes: AttemptNotes, fault: FaultSpec | None) -> InvokeResponse:
        there, back = self._recorder.latency(self._recorder.scenario.controls.latency.tool_ms), 0.0
        if fault and fault.effect in ("delay", "timeout"):
            there, back = (there, delay_of(fault)) if fault.phase in _AFTER_COMMIT else (there + delay_of(fault), 0)
        if (there or back) and there + back > (patience := _patience(dispatch)):
            notes.delivery = "timeout"
            self.stragglers.append(asyncio.create_task(self._straggle(dispatch, notes, fault, there)))
            await asyncio.sleep(patience)
            return _failure(dispatch, fault if fault and fault.effect == "timeout" else _TOO_LATE)
        if there:
            await asyncio.sleep(there)
        outcome = self._arrive(dispatch, notes, fault)
        if back:
            await asyncio.sleep(back)
        if fault and fault.effect in _DELIVERY:
            return _failure(dispatch, fault)
        if outcome.http_status != 200:
            return answered(f"Tool `{dispatch.spec.name}`", outcome.http_status, outcome.text, 0)
        if fault and fault.effect in ("partial", "stale"):
            notes.degraded = "partial" if fault.effect == "partial" else "stale"
            return _success(dispatch, _degraded(outcome.text, fault))
        return _success(dispatch, outcome.text)

    async def _straggle(self, dispatch: Dispatch, notes: AttemptNotes, fault: FaultSpec | None, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._arrive(dispatch, notes, fault)

    def _arrive(self, dispatch: Dispatch, notes: AttemptNotes, fault: FaultSpec | None) -> Outcome:
        if fault and fault.effect == "duplicate":
            self._arrive(dispatch, notes, None)
        recorder, before = self._recorder, self._recorder.business.hash
        outcome = Outcome("not_committed", "The request was not carried out.", 500)
        lost = fault and fault.effect in _DELIVERY and (fault.phase not in _AFTER_COMMIT or fault.effect == "dns")
        try:
            if not (lost or recorder.halted):
                outcome = self._carry_out(dispatch, fault)
        except FixtureMismatch as mismatch:
            recorder.halt("fixture_mismatch", str(mismatch))
        if outcome.http_status >= 500 and notes.delivery == "delivered":
            notes.delivery = "error"
        if dispatch.spec.effect == "write":
            notes.truth, arguments = outcome.commit_status, jsonform.dumps(dispatch.arguments)
            recorder.note_write(
                notes, dispatch.spec.name, arguments, notes.truth, before, outcome.changes, outcome.text
            )
        return outcome

    def _carry_out(self, dispatch: Dispatch, fault: FaultSpec | None) -> Outcome:
        recorder = self._recorder
        run = recorder.runs[dispatch.request.origin.run]
        if dispatch.binding is None:
            return self._memories.remember(run, dispatch.operation_key, **dispatch.arguments)
        request = Request(dispatch.spec, dispatch.arguments, dispatch.operation_key, run.principal, recorder.now_ms())
        if dispatch.spec.effect == "read":
            stale = bool(fault and fault.effect == "stale" and not fault.params.result)
            return recorder.business.read(request, stale=stale)
        halfway = bool(fault and fault.effect == "partial" and fault.phase == "after_dispatch_before_commit")
        return recorder.business.write(request, halfway=halfway)


def _patience(dispatch: Dispatch) -> float:
    endpoint = dispatch.binding and (dispatch.binding.definition.http or dispatch.binding.definition.mcp)
    return endpoint.timeout if endpoint else 30


def _success(dispatch: Dispatch, text: str) -> InvokeResponse:
    result = _NO_SECRETS.result(text, dispatch.spec.max_result_bytes)
    return InvokeResponse(result=result, commit_status=COMMIT_STATUS_COMMITTED)


def _failure(dispatch: Dispatch, fault: FaultSpec) -> InvokeResponse:
    """In the real backend's codes. Only a request that never left is known not to have committed."""
    tool, wait = f"Tool `{dispatch.spec.name}`", fault.params.retry_after_ms / 1000
    unsent = fault.phase == "before_dispatch" or fault.effect == "dns"
    known = COMMIT_STATUS_NOT_COMMITTED if unsent else COMMIT_STATUS_UNKNOWN
    match fault.effect:
        case "timeout":
            return failed(known, "tool_timeout", f"{tool} did not answer in time.", retryable=True, retry_after=wait)
        case "error":
            response = answered(tool, fault.params.status or 503, "", wait)
            response.commit_status = known if unsent else response.commit_status
            return response
        case "malformed":
            known = COMMIT_STATUS_COMMITTED if fault.phase == "response_delivery" else known
            return failed(known, "result_not_text", f"{tool} gave an answer that is not text.")
    if unsent:
        return failed(known, "tool_unreachable", f"{tool} cannot be reached.", retryable=True)
    return failed(known, "tool_disconnected", f"{tool} broke off the connection.", retryable=True)


def _degraded(text: str, fault: FaultSpec) -> str:
    value = parsed(text)
    if fault.effect == "stale":
        return orjson.dumps(value | (fault.params.result or {})).decode() if isinstance(value, dict) else text
    if isinstance(value, dict):
        dropped = fault.params.drop or list(value)[len(value) // 2 :]
        return orjson.dumps({key: part for key, part in value.items() if key not in dropped}).decode()
    return orjson.dumps(value[: len(value) // 2]).decode() if isinstance(value, list) else text[: len(text) // 2]
