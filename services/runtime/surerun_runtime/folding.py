"""The first half of the loop: folding a run's facts into its state."""

from dataclasses import replace

import orjson

from surerun_internal.v1.runtime_pb2 import Admission
from surerun_runtime import facts, messages
from surerun_runtime.facts import Fact
from surerun_runtime.progress import Observation
from surerun_runtime.state import Answer, Call, Exchange, Reason, RunState, Step

REPAIR = "That answer does not fit the required JSON Schema: {}. Answer again, with the corrected JSON alone."


def fold(state: RunState, fact: Fact) -> None:
    """Depends on nothing but its arguments, so that replaying a log gives the state that wrote it."""
    if fact.operation == facts.MODEL_COMPLETED:
        _take_turn(state, fact)
    elif fact.operation == facts.TOOL_COMPLETED:
        _close_call(state, fact)
    elif fact.operation.startswith("run."):
        _fold_life(state, fact)
    elif fact.step in state.calls:
        _fold_open_call(state.calls[fact.step], fact)
    else:
        _fold_between_calls(state, fact)


def _fold_life(state: RunState, fact: Fact) -> None:
    match fact.operation:
        case facts.QUEUED:
            state.admission, state.admitted_at = Admission.FromString(fact.body), fact.started_at
            state.joined = state.admission.turn.number <= 1 or state.admission.HasField("fork")
        case facts.CLAIMED:
            state.status, state.claims, state.stopped_by_this_owner = "running", state.claims + 1, False
        case facts.WAITING:
            state.status = fact.name
        case facts.LIMITED:
            state.limited = Reason(fact.code, fact.body.decode())
        case facts.STOPPING:
            state.stopping, state.stopped_by_this_owner = Reason(fact.code, fact.body.decode()), True
        case facts.SUCCEEDED | facts.FAILED | facts.CANCELLED:
            state.status = fact.operation.removeprefix("run.")


def _fold_open_call(call: Call, fact: Fact) -> None:
    call.has_approval |= fact.operation in (facts.APPROVAL_REQUESTED, facts.APPROVAL_DECIDED)
    match fact.operation:
        case facts.TOOL_FAILED:
            _note_failure(call, fact, fact.body.decode())
            call.waits_for = ""
        case facts.TOOL_UNKNOWN:
            _note_failure(call, fact, fact.body.decode())
            _await_person(call, "needs_attention")
        case facts.APPROVAL_REQUESTED:
            call.retry_at, call.trouble = fact.retry_at, None
            _await_person(call, "approval_wait")
        case facts.APPROVAL_DECIDED | facts.TOOL_RESOLVED if call.waits_for:
            call.waits_for, call.retry_at = "", 0
        case facts.APPROVAL_DECIDED | facts.TOOL_RESOLVED:
            call.answered = True


def _await_person(call: Call, status: str) -> None:
    if call.answered:
        call.answered, call.retry_at = False, 0
    else:
        call.waits_for = status


def _fold_between_calls(state: RunState, fact: Fact) -> None:
    match fact.operation:
        case facts.MODEL_FAILED:
            failure = orjson.loads(fact.body)
            _count(state, fact)
            _note_failure(state.turn, fact, failure["error"])
            state.turn.failed_models += () if failure["text"] or "window" in failure else (fact.name,)
            state.window = failure.get("window") or state.window
        case facts.THREAD_JOINED:
            state.joined = True
        case facts.MEMORY_RECALLED:
            state.memories = fact.body.decode()
        case facts.OUTPUT_REJECTED:
            state.exchanges[-1].parts.append(messages.said("user", REPAIR.format(fact.body.decode())))
            state.answer, state.repairs = None, state.repairs + 1
        case facts.RESULT_HELD:
            _open_own_call(state, Call(fact.step, name="", arguments=fact.body.decode(), publishes=True))
        case facts.COMPENSATION_STARTED:
            write = next(c for exchange in state.exchanges for c in exchange.calls if c.number == int(fact.body))
            write.undone = "started"
            _open_own_call(state, Call(fact.step, name=write.name, arguments=write.arguments, undoes=write))


def _open_own_call(state: RunState, call: Call) -> None:
    state.calls, state.turn = {call.number: call}, Step(call.number + 1)


def _count(state: RunState, fact: Fact) -> None:
    state.input_tokens += fact.input_tokens
    state.output_tokens += fact.output_tokens
    state.cost += fact.cost
    state.pending += fact.pending


def _note_failure(step: Step, fact: Fact, message: str) -> None:
    step.attempts, step.retry_at, step.trouble = fact.attempt, fact.retry_at, Reason(fact.code, message)


def _take_turn(state: RunState, fact: Fact) -> None:
    """A call's step comes from its position in the response, never from a provider's id or from timing."""
    _count(state, fact)
    state.last_turn_tokens = fact.input_tokens + fact.output_tokens
    turn = messages.read_turn(fact.body, fact.step)
    calls = [Call(n, id=c.id, name=c.name, arguments=c.arguments) for n, c in enumerate(turn.calls, fact.step + 1)]
    _open_exchange(state, Exchange(fact.step, [turn.message], calls))
    if not calls:
        state.answer = Answer(turn.text, fact.code)


def _open_exchange(state: RunState, exchange: Exchange) -> None:
    state.exchanges.append(exchange)
    state.calls = {call.number: call for call in exchange.calls}
    state.turn = Step(exchange.step + 1 + len(exchange.calls))


def _close_call(state: RunState, fact: Fact) -> None:
    call = state.calls[fact.step]
    call.result, call.error, call.commit_status, call.waits_for = fact.body, fact.code, fact.commit_status, ""
    if fact.commit_status == "duplicate_suppressed" and (recorded := inherited_twin(state, call)):
        state.inherited.remove(recorded)
    if call.id:
        _close_exchange_if_answered(state)
        return
    state.calls = {}
    if call.undoes:
        call.undoes.undone = call.commit_status or ("not_started" if call.error else "committed")
        exchange = next(e for e in state.exchanges if e.step < call.undoes.number <= e.step + len(e.calls))
        exchange.parts[call.undoes.number - exchange.step] = _result_message(call.undoes)
    elif not call.error:
        state.approved = fact.body.decode()
    elif not state.stopping:
        state.stopping = Reason(call.error, fact.body.decode())


def _close_exchange_if_answered(state: RunState) -> None:
    """Results enter the history in the order of the calls, whatever order they came in."""
    calls = state.calls.values()
    if any(call.result is None for call in calls):
        return
    state.exchanges[-1].parts += map(_result_message, calls)
    state.trail.add(
        [Observation(c.name, c.arguments, c.result or b"", bool(c.error), bool(c.commit_status)) for c in calls]
    )
    state.tool_calls += len(calls)
    state.calls = {}


def _result_message(call: Call) -> bytes:
    note = b"\n[This write has since been undone.]" if call.undone == "committed" else b""
    return messages.tool_result(call.id, (call.result or b"") + note, call.error)


def inherited_twin(state: RunState, call: Call) -> Call | None:
    """The source's write that this call of a fork would repeat."""
    twins = (w for w in state.inherited if w.name == call.name and messages.same_arguments(w.arguments, call.arguments))
    return next(twins, None)


def inherit(state: RunState, source: RunState) -> None:
    """Gives a fork, right after its first fact, what its source had done before the fork's first step."""
    first = state.admission.fork.step
    for exchange in source.exchanges:
        if exchange.step >= first or not exchange.calls:
            break
        calls = [
            replace(c, of_source=True)
            if c.number < first
            else Call(c.number, id=c.id, name=c.name, arguments=c.arguments)
            for c in exchange.calls
        ]
        _open_exchange(state, Exchange(exchange.step, exchange.parts[:1], calls))
        _close_exchange_if_answered(state)
    later = [c for exchange in source.exchanges for c in exchange.calls if c.number >= first and c.took_effect]
    state.inherited = later + source.inherited
