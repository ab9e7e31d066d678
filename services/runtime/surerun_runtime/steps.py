"""Carries out one attempt at one step, and states its outcome as a fact."""

from collections.abc import Callable
from decimal import Decimal

import orjson

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_UNKNOWN,
    CommitStatus,
    CompleteRequest,
    InvokeRequest,
    Origin,
)
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.patience import persist
from surerun_runtime import facts, loop
from surerun_runtime.facts import Fact
from surerun_runtime.loop import AskModel, CallTool
from surerun_runtime.ports import World
from surerun_runtime.state import RunState

_COMMIT_STATUSES = {number: name.removeprefix("COMMIT_STATUS_").lower() for name, number in CommitStatus.items()} | {
    0: ""
}


class Steps:
    """A gateway that cannot be reached costs no attempt: the same call is made again until it answers."""

    def __init__(self, state: RunState, manifest: Manifest, epoch: int, world: World) -> None:
        self._state = state
        self._manifest = manifest
        self._world = world
        admission = state.admission
        self._origin = Origin(
            tenant=state.tenant,
            run=state.id,
            epoch=epoch,
            release=state.release,
            key_id=admission.key_id,
            subject=admission.subject,
            tenant_version=admission.tenant_version,
        )

    async def ask_model(self, ask: AskModel, on_text: Callable[[str], None]) -> Fact:
        request = CompleteRequest(
            origin=self._origin,
            step=ask.step,
            attempt=ask.attempt,
            messages=loop.prompt(self._state, self._manifest, ask),
            offer_tools=ask.offer_tools,
        )
        started_at = self._world.clock()
        response = await persist(lambda: self._world.gateways.complete(request, on_text))
        fact = Fact(
            facts.MODEL_COMPLETED,
            response.message,
            response.finish_reason,
            ask.step,
            ask.attempt,
            self._manifest.model.name,
            started_at=started_at,
            input_tokens=response.input_tokens,
            output_tokens=response.output_tokens,
            cost=Decimal(response.cost_usd or 0),
        )
        if response.HasField("failure"):
            failure = response.failure
            text = orjson.loads(response.message).get("content") if response.message else None
            fact.operation, fact.code = facts.MODEL_FAILED, failure.code
            fact.body = orjson.dumps({"error": failure.message, "text": text or ""})
            if failure.retryable:
                fact.retry_at = self._retry_time(ask, failure.retry_after_seconds)
        return fact

    async def call_tool(self, call: CallTool) -> Fact:
        request = InvokeRequest(
            origin=self._origin,
            step=call.step,
            attempt=call.attempt,
            tool=call.name,
            arguments=call.arguments,
            closing=call.closing,
        )
        started_at = self._world.clock()
        response = await persist(lambda: self._world.gateways.invoke(request))
        fact = Fact(
            facts.TOOL_COMPLETED,
            response.result.encode(),
            step=call.step,
            attempt=call.attempt,
            name=call.name if call.name in self._manifest.tools else "",
            commit_status=_COMMIT_STATUSES[response.commit_status],
            started_at=started_at,
        )
        if response.HasField("failure"):
            failure = response.failure
            fact.body, fact.code = failure.message.encode(), failure.code
            if call.closing:
                return fact
            if failure.retryable and (retry_at := self._retry_time(call, failure.retry_after_seconds)):
                fact.operation, fact.retry_at = facts.TOOL_FAILED, retry_at
            elif response.commit_status == COMMIT_STATUS_UNKNOWN:
                fact.operation = facts.TOOL_UNKNOWN
        return fact

    def _retry_time(self, call: AskModel | CallTool, asked_for: float) -> int:
        return loop.retry_time(self._state, self._manifest, call, asked_for, self._world.clock())
