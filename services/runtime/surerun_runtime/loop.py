"""The second half of the loop: deciding from a run's state what happens next. Nothing here does I/O."""

import zlib

from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.manifest import Manifest
from surerun_runtime import facts, limits, results
from surerun_runtime.actions import Action, AskModel, CallTool, Recall, Work
from surerun_runtime.facts import Fact, Mail
from surerun_runtime.folding import inherited_twin
from surerun_runtime.state import Call, Reason, RunState, Step

MOST_CALLS_AT_ONCE = 16
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 86400
_CANCELLATIONS = ("cancelled", "approval_denied", "approval_expired")
_PAST_DEADLINE = Reason("deadline_exceeded", "The run passed its deadline: the request's or `limits.deadline`.")
NOT_ENDED = Reason("run_stopped", "The run stopped before this call ended.")


def decide(state: RunState, manifest: Manifest, now: int) -> Fact | Work:
    """A fact follows from the state alone, and is to be recorded. After `run.waiting`, the worker lets go."""
    if state.stopping:
        return _wind_down(state, manifest, state.stopping, now)
    if state.answer and not state.calls:
        return results.conclude(state, manifest, state.answer)
    if 0 < state.admission.deadline <= now:
        return facts.stop(*_PAST_DEADLINE)
    if state.calls:
        return _make_calls(state, manifest, now)
    if not state.joined:
        return _wait(state, "queued", Step(0), 0)
    if state.memories is None and manifest.app.memory != "none":
        return Work([Recall()], state.admission.deadline)
    return _ask_model(state, manifest, now)


def react(state: RunState, mail: Mail) -> Fact | None:
    """Mail only says where to look. What a person decided is read from the tool gateway, by making the call again."""
    if mail.kind == "cancel":
        return None if state.stopping else facts.stop("cancelled", "The run was cancelled.")
    if mail.kind == "turn":
        return None if state.joined else Fact(facts.THREAD_JOINED)
    call = state.calls.get(mail.step)
    if call is None or call.result is not None:
        return None
    subject, _, decision = mail.kind.partition(".")
    return Fact(facts.APPROVAL_DECIDED if subject == "approval" else facts.TOOL_RESOLVED, b"", decision, mail.step)


def hand_over(now: int) -> Fact:
    """Lets go of a run that has nothing under way, for any worker to claim at once."""
    return Fact(facts.WAITING, name="queued", retry_at=now)


def retry_time(state: RunState, manifest: Manifest, step: int, attempt: int, asked_for: float, now: int) -> int:
    """When to make the next attempt, or 0 when the attempts are spent. The jitter is the same on every replay."""
    if attempt >= manifest.app.limits.attempts:
        return 0
    jitter = 0.5 + zlib.crc32(f"{state.id}/{step}/{attempt}".encode()) / 2**33
    backoff = min(_FIRST_BACKOFF_SECONDS * 2.0 ** (attempt - 1), _LONGEST_BACKOFF_SECONDS) * jitter
    return now + int(max(backoff, min(asked_for, _LONGEST_RETRY_AFTER_SECONDS)) * SECOND)


def tool_name(call: Call, manifest: Manifest) -> str:
    """A name that the model made up is user content, and stays out of envelopes."""
    tool = manifest.tools.get(call.name)
    if tool is None:
        return ""
    return tool.compensate.tool if call.undoes and tool.compensate else tool.name


def _ask_model(state: RunState, manifest: Manifest, now: int) -> Fact | Work:
    turn = state.turn
    if turn.trouble and not turn.retry_at:
        gave_up = f" Gave up after {turn.attempts} attempts." if turn.attempts > 1 else ""
        return facts.stop(turn.trouble.code, turn.trouble.message + gave_up)
    if turn.retry_at > now:
        return _wait(state, "retry_wait", turn, turn.retry_at)
    if reason := limits.spent(state, manifest):
        return facts.stop(*reason)
    if not (state.limited or state.repairs) and (reason := limits.last_turn(state, manifest)):
        return Fact(facts.LIMITED, reason.message.encode(), reason.code, turn.number)
    offer_tools = bool(manifest.tools) and not (state.limited or state.repairs)
    return Work([AskModel(turn.number, turn.attempts + 1, offer_tools)], state.admission.deadline)


def _make_calls(state: RunState, manifest: Manifest, now: int) -> Fact | Work:
    ready: list[Action] = []
    waiting: list[Call] = []
    for position, call in enumerate(state.calls.values()):
        if call.result is not None:
            continue
        if call.id and (fact := _without_calling(state, manifest, call, position)):
            return fact
        if call.waits_for == "needs_attention" or call.retry_at > now:
            waiting.append(call)
        elif len(ready) < MOST_CALLS_AT_ONCE:
            ready.append(CallTool(call.number, call.attempts + 1, call, _approval_reason(state, call)))
    soonest = _earliest(*(call.retry_at for call in waiting)) if waiting else 0
    if ready:
        return Work(ready, _earliest(soonest, _deadline(state)))
    # A retry moves by itself, so only a run that can do nothing but wait says that it waits on a person.
    call = min(waiting, key=lambda call: ("", "needs_attention", "approval_wait").index(call.waits_for))
    return _wait(state, call.waits_for or "retry_wait", call, soonest)


def _without_calling(state: RunState, manifest: Manifest, call: Call, position: int) -> Fact | None:
    if state.limited:
        return facts.stop(state.limited.code, f"{state.limited.message} The model then asked for tools again.")
    if state.repairs:
        return facts.stop("output_invalid", "The model asked for tools instead of correcting its answer.")
    if reason := limits.refuses_call(state, manifest, call.number, position):
        return _closed(call, manifest, reason)
    if state.inherited and not call.attempts and (twin := inherited_twin(state, call)):
        fact = Fact(facts.TOOL_COMPLETED, twin.result or b"", twin.error, call.number, 1, tool_name(call, manifest))
        fact.commit_status = "duplicate_suppressed"
        return fact
    return None


def _approval_reason(state: RunState, call: Call) -> str:
    if call.id and state.inherited and any(write.name == call.name for write in state.inherited):
        return f"This is a fork of {state.admission.fork.run}, which already called this tool, with other arguments."
    return "A person was asked about this call." if call.has_approval else ""


def _deadline(state: RunState) -> int:
    """A run that is stopping has only its compensations left, and they are not bound by it."""
    return 0 if state.stopping else state.admission.deadline


def _wait(state: RunState, status: str, step: Step, until: int) -> Fact:
    code, message = step.trouble or ("", "")
    wake_at = _earliest(until, _deadline(state))
    return Fact(facts.WAITING, message.encode(), code, step.number, step.attempts, status, retry_at=wake_at)


def _earliest(*times: int) -> int:
    return min(filter(None, times), default=0)


def _closed(call: Call, manifest: Manifest, reason: Reason) -> Fact:
    body, name = reason.message.encode(), tool_name(call, manifest)
    return Fact(facts.TOOL_COMPLETED, body, reason.code, call.number, call.attempts + 1, name)


def _wind_down(state: RunState, manifest: Manifest, reason: Reason, now: int) -> Fact | Work:
    """Closes every open call with a result, undoes what is to be undone, latest first, and ends the run."""
    if any(call.undoes for call in state.calls.values()):
        return _make_calls(state, manifest, now)
    if state.calls:
        return _close_calls(state, manifest)
    ending = "cancelled" if reason.code in _CANCELLATIONS else "failed"
    writes = [call for exchange in state.exchanges for call in exchange.calls if not call.of_source]
    for write in reversed(writes):
        tool = manifest.tools.get(write.name) if write.commit_status == "committed" and not write.undone else None
        if tool and tool.compensate and ending in tool.compensate.when:
            if state.stopped_by_this_owner:
                return hand_over(now)  # stopping may have raised the fences above this owner's epoch
            step, name = state.turn.number, tool.compensate.tool
            return Fact(facts.COMPENSATION_STARTED, str(write.number).encode(), step=step, name=name)
    left = _naming("could not be undone", [w for w in writes if w.undone not in ("", "committed")])
    left += _naming("may or may not have happened", [w for w in writes if w.commit_status == "unknown"])
    message = "" if reason.code == "cancelled" and not left else reason.message + left
    return Fact(f"run.{ending}", message.encode(), reason.code, started_at=state.admitted_at)


def _naming(what: str, writes: list[Call]) -> str:
    return f" These writes {what}: {', '.join(f'`{w.name}` at step {w.number}' for w in writes)}." if writes else ""


def _close_calls(state: RunState, manifest: Manifest) -> Fact | Work:
    """The tool gateway says what became of a write, and withdraws a request for approval, recorded here or not."""
    asked: list[Action] = []
    for call in state.calls.values():
        if call.result is None:
            if not (call.publishes or call.name in manifest.tools):
                return _closed(call, manifest, NOT_ENDED)
            asked.append(CallTool(call.number, call.attempts + 1, call, closing=True))
    return Work(asked)
