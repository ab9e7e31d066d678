"""The second half of the loop: deciding from a run's state what happens next. Nothing here does I/O."""

import zlib
from typing import NamedTuple

from surerun.v1.content_pb2 import Content
from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Manifest
from surerun_runtime import facts, messages
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.state import Answer, Call, Reason, RunState, Step

MOST_CALLS_AT_ONCE = 16
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
_STOP_REASONS = {"length": "max_output_tokens", "refusal": "refusal"}


class AskModel(NamedTuple):
    step: int
    attempt: int
    offer_tools: bool


class CallTool(NamedTuple):
    step: int
    attempt: int
    name: str
    arguments: str
    closing: bool = False


class Work(NamedTuple):
    """The calls that should be under way now, and when to decide again if none of them ends (0 for never)."""

    calls: list[AskModel | CallTool]
    wake_at: int = 0


def decide(state: RunState, manifest: Manifest, now: int) -> Fact | Work:
    """A fact follows from the state alone, and is to be recorded. After `run.waiting`, the worker lets go."""
    if state.stopping:
        return _wind_down(state, manifest, state.stopping)
    if state.answer:
        return _succeed(state, manifest, state.answer)
    if 0 < state.admission.deadline <= now:
        return stop("deadline_exceeded", "The run passed its deadline. Raise `limits.deadline` if it needs longer.")
    return _call_tools(state, manifest, now) if state.calls else _ask_model(state, manifest, now)


def react(state: RunState, mail: Mail) -> Fact | None:
    if mail.kind == "cancel" and not state.stopping:
        return stop("cancelled", "The run was cancelled.")
    return None


def stop(code: str, message: str) -> Fact:
    return Fact(facts.STOPPING, message.encode(), code)


def prompt(state: RunState, manifest: Manifest, ask: AskModel) -> bytes:
    """The messages of a model turn, as a JSON array."""
    parts = [messages.said("system", manifest.app.prompt)] if manifest.app.prompt else []
    parts += state.history
    if manifest.tools and not ask.offer_tools:
        parts.append(messages.said("user", "No more tools can be called. Answer now, with what you have."))
    return b"[%b]" % b",".join(parts)


def retry_time(state: RunState, manifest: Manifest, call: AskModel | CallTool, asked_for: float, now: int) -> int:
    """When to make the next attempt, or 0 when the attempts are spent. The jitter is the same on every replay."""
    if call.attempt >= manifest.app.limits.attempts:
        return 0
    jitter = 0.5 + zlib.crc32(f"{state.id}/{call.step}/{call.attempt}".encode()) / 2**33
    backoff = min(_FIRST_BACKOFF_SECONDS * 2.0 ** (call.attempt - 1), _LONGEST_BACKOFF_SECONDS) * jitter
    return now + int(max(backoff, asked_for) * SECOND)


def _has_room_for_tools(step: int, manifest: Manifest) -> bool:
    """A turn is offered tools only if a call, and a turn to read its result, still fit."""
    return step + 2 <= manifest.app.limits.steps


def _ask_model(state: RunState, manifest: Manifest, now: int) -> Fact | Work:
    turn = state.turn
    if turn.trouble and not turn.retry_at:
        gave_up = f" Gave up after {turn.attempts} attempts." if turn.attempts > 1 else ""
        return stop(turn.trouble.code, turn.trouble.message + gave_up)
    if turn.retry_at > now:
        return _wait(state, "retry_wait", turn, turn.retry_at)
    offer_tools = bool(manifest.tools) and _has_room_for_tools(turn.number, manifest)
    return Work([AskModel(turn.number, turn.attempts + 1, offer_tools)], state.admission.deadline)


def _call_tools(state: RunState, manifest: Manifest, now: int) -> Fact | Work:
    limit = manifest.app.limits.steps
    if not _has_room_for_tools(next(iter(state.calls)) - 1, manifest):
        return stop("step_limit", f"The model still asked for tools at the limit of {limit} steps (`limits.steps`).")
    ready: list[AskModel | CallTool] = []
    retrying, unknown = [], []
    for call in state.calls.values():
        if call.result is not None:
            continue
        if call.number >= limit:
            return _closed(call, manifest, Reason("step_limit", "The run has no steps left for this call."))
        if call.unknown:
            unknown.append(call)
        elif call.retry_at > now:
            retrying.append(call)
        elif len(ready) < MOST_CALLS_AT_ONCE:
            ready.append(CallTool(call.number, call.attempts + 1, call.name, call.arguments))
    soonest = min(retrying, key=lambda call: call.retry_at, default=None)
    if ready:
        return Work(ready, _earliest(soonest.retry_at if soonest else 0, state.admission.deadline))
    if soonest:
        return _wait(state, "retry_wait", soonest, soonest.retry_at)
    return _wait(state, "needs_attention", unknown[0], 0)


def _wait(state: RunState, status: str, step: Step, until: int) -> Fact:
    code, message = step.trouble or ("", "")
    wake_at = _earliest(until, state.admission.deadline)
    return Fact(facts.WAITING, message.encode(), code, step.number, step.attempts, status, retry_at=wake_at)


def _earliest(*times: int) -> int:
    return min(filter(None, times), default=0)


def _closed(call: Call, manifest: Manifest, reason: Reason) -> Fact:
    name = call.name if call.name in manifest.tools else ""
    return Fact(facts.TOOL_COMPLETED, reason.message.encode(), reason.code, call.number, call.attempts + 1, name)


def _wind_down(state: RunState, manifest: Manifest, reason: Reason) -> Fact | Work:
    """Every open call is closed with a result. For a write, the journal says what became of it."""
    writes: list[AskModel | CallTool] = []
    for call in state.calls.values():
        if call.result is None:
            tool = manifest.tools.get(call.name)
            if tool is None or tool.effect == "read":
                return _closed(call, manifest, Reason("run_stopped", "The run stopped before this call ended."))
            writes.append(CallTool(call.number, call.attempts + 1, call.name, call.arguments, closing=True))
    if writes:
        return Work(writes)
    if reason.code == "cancelled":
        return Fact(facts.CANCELLED, code=reason.code, started_at=state.admitted_at)
    return Fact(facts.FAILED, reason.message.encode(), reason.code, started_at=state.admitted_at)


def _succeed(state: RunState, manifest: Manifest, answer: Answer) -> Fact:
    cut_short = bool(manifest.tools) and not _has_room_for_tools(state.turn.number - 1, manifest)
    reason = _STOP_REASONS.get(answer.finish_reason) or ("step_limit" if cut_short else "completed")
    return Fact(facts.SUCCEEDED, Content(text=answer.text).SerializeToString(), reason, started_at=state.admitted_at)
