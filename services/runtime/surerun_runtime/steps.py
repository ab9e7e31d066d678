"""Carries out one action, and states its outcome as a fact."""

from collections.abc import Callable
from decimal import Decimal

import orjson

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_UNKNOWN,
    CommitStatus,
    CompleteRequest,
    CompleteResponse,
    InvokeRequest,
    InvokeResponse,
    Origin,
    Undo,
)
from surerun_internal.v1.memory_pb2 import RecallRequest
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.patience import persist
from surerun_runtime import facts, loop
from surerun_runtime.actions import AskModel, CallTool
from surerun_runtime.context import Context, show_memories
from surerun_runtime.facts import Fact
from surerun_runtime.ports import Journal, World
from surerun_runtime.state import RunState

_COMMIT_STATUSES = {
    number: name.removeprefix("COMMIT_STATUS_").lower() for name, number in CommitStatus.items() if number
}


class Steps:
    """A gateway that cannot be reached costs no attempt: the same call is made again until it answers."""

    def __init__(self, state: RunState, manifest: Manifest, journal: Journal, world: World) -> None:
        self._state = state
        self._manifest = manifest
        self._journal = journal
        self._world = world
        self._context = Context(state, manifest)
        self._has_thread_to_read = state.admission.turn.number > 1
        admission = state.admission
        self._origin = Origin(
            tenant=state.tenant,
            run=state.id,
            epoch=journal.epoch,
            release=state.release,
            key_id=admission.key_id,
            subject=admission.identity.subject,
            tenant_version=admission.tenant_version,
        )

    async def recall(self) -> Fact:
        state = self._state
        thread = state.admission.turn.thread
        request = RecallRequest(tenant=state.tenant, app=state.app, subject=self._origin.subject, thread=thread)
        response = await persist(lambda: self._world.gateways.recall(request))
        return Fact(facts.MEMORY_RECALLED, show_memories(response.memories).encode())

    async def ask_model(self, ask: AskModel, on_text: Callable[[str], None]) -> Fact:
        if self._has_thread_to_read:
            await persist(self._read_thread)
        request = CompleteRequest(
            origin=self._origin,
            step=ask.step,
            attempt=ask.attempt,
            messages=self._context.prompt(),
            offer_tools=ask.offer_tools,
            deadline=self._state.admission.deadline,
            failed_models=self._state.turn.failed_models,
        )
        started_at = self._world.clock()
        response = await persist(lambda: self._world.gateways.complete(request, on_text))
        fact = Fact(
            facts.MODEL_COMPLETED,
            response.message,
            response.finish_reason,
            ask.step,
            ask.attempt,
            response.model or self._manifest.model.name,
            started_at=min(started_at, response.started_at or started_at),
            input_tokens=response.input_tokens,
            output_tokens=response.output_tokens,
            cost=Decimal(response.cost_usd or 0),
        )
        if response.HasField("failure"):
            self._fail_turn(fact, response, len(request.messages))
        return fact

    async def _read_thread(self) -> None:
        self._context.forget_earlier()
        async for turn in self._journal.earlier_turns(self._state.admission.turn):
            if not self._context.add_earlier(turn):
                break
        self._has_thread_to_read = False

    def _fail_turn(self, fact: Fact, response: CompleteResponse, prompt_size: int) -> None:
        failure = response.failure
        text = orjson.loads(response.message).get("content") if response.message else None
        body = {"error": failure.message, "text": text or ""}
        fact.pending = Decimal(response.pending_usd or 0)
        if response.falls_back and not text:
            fact.retry_at = self._world.clock()
        elif failure.retryable:
            fact.retry_at = self._retry_time(fact, failure.retry_after_seconds)
        elif failure.code == "context_too_long" and len(self._context.prompt(prompt_size // 2)) < prompt_size:
            body["window"], fact.retry_at = prompt_size // 2, self._world.clock()
        fact.operation, fact.code, fact.body = facts.MODEL_FAILED, failure.code, orjson.dumps(body)

    async def call_tool(self, action: CallTool) -> Fact:
        call, admission = action.call, self._state.admission
        request = InvokeRequest(
            origin=self._origin,
            step=action.step,
            attempt=action.attempt,
            tool=call.name,
            arguments=call.arguments,
            closing=action.closing,
            identity=admission.identity,
            thread=admission.turn.thread,
            approval_reason=action.approval_reason,
            publish=call.publishes,
            undo=Undo(step=call.undoes.number) if call.undoes else None,
        )
        started_at = self._world.clock()
        response = await persist(lambda: self._world.gateways.invoke(request))
        fact = Fact(
            facts.TOOL_COMPLETED,
            response.result.encode(),
            step=action.step,
            attempt=action.attempt,
            name=loop.tool_name(call, self._manifest),
            commit_status=_COMMIT_STATUSES.get(response.commit_status, ""),
            started_at=min(started_at, response.started_at or started_at),
        )
        if action.closing and (call.publishes or self._manifest.tools[call.name].effect == "read"):
            fact.body, fact.code, fact.commit_status = loop.NOT_ENDED.message.encode(), loop.NOT_ENDED.code, ""
        elif response.HasField("failure"):
            fact.body, fact.code = response.failure.message.encode(), response.failure.code
            if not action.closing:
                self._keep_open_if_unsettled(fact, response)
        elif response.HasField("approval"):
            fact.operation, fact.body = facts.APPROVAL_REQUESTED, response.approval.id.encode()
            fact.retry_at = max(response.approval.expires_at, self._world.clock() + SECOND // 10)
        return fact

    def _keep_open_if_unsettled(self, fact: Fact, response: InvokeResponse) -> None:
        if response.failure.retryable and (retry_at := self._retry_time(fact, response.failure.retry_after_seconds)):
            fact.operation, fact.retry_at = facts.TOOL_FAILED, retry_at
        elif response.commit_status == COMMIT_STATUS_UNKNOWN:
            fact.operation = facts.TOOL_UNKNOWN

    def _retry_time(self, fact: Fact, asked_for: float) -> int:
        return loop.retry_time(self._state, self._manifest, fact.step, fact.attempt, asked_for, self._world.clock())
