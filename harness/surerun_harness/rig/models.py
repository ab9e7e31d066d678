"""The model gateway's own core, between a run and the agent, with the faults of a provider and of the context."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace

import orjson

from surerun_harness.faults import FaultSpec
from surerun_harness.record import ModelCall
from surerun_harness.rig.agents import Agent
from surerun_harness.rig.recorder import Recorder, delay_of
from surerun_harness.script import FixtureMismatch
from surerun_internal.v1.gateways_pb2 import CompleteRequest, CompleteResponse
from surerun_kernel.authority import Authority
from surerun_model_gateway.completions import Completions
from surerun_model_gateway.dispatch import Dispatcher
from surerun_model_gateway.memory_ledger import MemoryLedger
from surerun_model_gateway.providers.abstract import Completion, Prompt, ProviderError
from surerun_model_gateway.rates import Rates
from surerun_model_gateway.routing import Router

_turn: ContextVar[str] = ContextVar("turn")
"""The action id of the model turn under way, which a provider is not told."""


class ModelGateway:
    def __init__(self, recorder: Recorder, authority: Authority, agent: Agent) -> None:
        self._recorder = recorder
        self._agent = agent
        clock = recorder.clock
        self.ledger = MemoryLedger(clock)
        dispatcher = Dispatcher(self.ledger, agent, Router(clock, recorder.random), Rates(clock, lambda: 1), clock)
        self.completions = Completions(authority, dispatcher, defaultdict(lambda: self), clock)

    async def ask(self, request: CompleteRequest, on_text: Callable[[str], None]) -> CompleteResponse:
        """For the runtime."""
        recorder, run = self._recorder, request.origin.run
        _turn.set(action_id := f"{run}-{request.step}")
        if fault := recorder.strike("context", action_id):
            request.messages = _tampered(request.messages, fault)
        sequence, started_ms = recorder.next(), recorder.now_ms()
        response = await self.completions.complete(request, lambda piece: on_text(piece.delta))
        call = ModelCall(
            sequence=sequence,
            turn=recorder.runs[run].turn,
            step=request.step,
            attempt=request.attempt,
            started_vt_ms=started_ms,
            ended_vt_ms=recorder.now_ms(),
            messages_json=request.messages.decode(),
            offered_tools=request.offer_tools,
            message_json=response.message.decode(),
            error=response.failure.code,
            retryable=response.failure.retryable,
            retry_after_ms=response.failure.retry_after_seconds * 1000,
            input_tokens=response.input_tokens,
            output_tokens=response.output_tokens,
            cost_usd=response.cost_usd or "0",
        )
        recorder.model_calls.setdefault((run, request.step, request.attempt), call)  # a repeat gets the stored answer
        return response

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        """For the gateway, as its every provider."""
        recorder = self._recorder
        fault = recorder.strike("model", _turn.get())
        wait = fault.params.retry_after_ms / 1000 if fault else 0
        if fault and fault.effect == "rate_limit":
            raise ProviderError(
                "provider_rate_limited", "The provider is rate limited.", retryable=True, retry_after=wait
            )
        if fault and fault.effect == "timeout":
            await asyncio.sleep(delay_of(fault))
            raise ProviderError("provider_timeout", "The provider fell silent.", retryable=True, maybe_billed=True)
        if self._agent.mode == "A" and (milliseconds := recorder.scenario.controls.latency.model_ms):
            await asyncio.sleep(recorder.latency(milliseconds))
        completion = await self._answer(prompt, on_text)
        return _broken(completion, fault) if fault else completion

    async def _answer(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        try:
            if not self._recorder.halted:
                return await self._agent.complete(prompt, on_text)
        except ProviderError:
            raise
        except FixtureMismatch as mismatch:
            self._recorder.halt("fixture_mismatch", str(mismatch))
        except Exception as failure:
            self._recorder.abort(failure)
        raise ProviderError("halted", "The trial has been halted.")


def _broken(completion: Completion, fault: FaultSpec) -> Completion:
    message = orjson.loads(completion.message)
    if fault.effect == "cut_stream":
        text = message.get("content") or ""
        partial = orjson.dumps({"role": "assistant", "content": text[: len(text) // 2]})
        raise ProviderError("stream_cut", "The stream broke off.", retryable=True, maybe_billed=True, partial=partial)
    nameless = {"id": "call_bad", "type": "function", "function": {"name": "no_such_tool", "arguments": "{}"}}
    message["tool_calls"] = message.get("tool_calls") or [nameless]
    function = message["tool_calls"][0]["function"]
    cut = function["arguments"][: len(function["arguments"]) // 2]
    function["arguments"] = cut if fault.params.arguments is None else fault.params.arguments
    return replace(completion, message=orjson.dumps(message))


def _tampered(prompt: bytes, fault: FaultSpec) -> bytes:
    """Only what the model is shown changes. The run's log stays as it is."""
    messages = orjson.loads(prompt)
    if fault.effect == "alter":
        for message in (message for message in messages if message["role"] == "tool"):
            for old, new in fault.params.replace.items():
                message["content"] = message["content"].replace(old, new)
        return orjson.dumps(messages)
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    kept_from = [*starts, len(messages)][max(len(starts) - fault.params.keep, 0)]
    asked = max((index for index in range(kept_from) if messages[index]["role"] == "user"), default=0)
    return orjson.dumps([m for i, m in enumerate(messages) if m["role"] == "system" or i == asked or i >= kept_from])
