"""The first half of the loop: folding a run's facts into its state."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

import orjson

from surerun_internal.v1.runtime_pb2 import Admission
from surerun_runtime import facts, messages
from surerun_runtime.facts import Fact


class Reason(NamedTuple):
    code: str
    message: str


@dataclass(slots=True)
class Step:
    """A model turn or a tool call that has no final result yet."""

    number: int
    attempts: int = 0
    retry_at: int = 0
    trouble: Reason | None = None
    """Why the last attempt failed."""


@dataclass(slots=True, kw_only=True)
class Call(Step):
    id: str
    name: str
    arguments: str
    unknown: bool = False
    """The write may have happened, and no further attempt is safe."""
    result: bytes | None = None


class Answer(NamedTuple):
    text: str
    finish_reason: str


@dataclass(slots=True)
class RunState:
    tenant: str
    id: str
    app: str
    release: str
    admission: Admission = field(default_factory=Admission)
    admitted_at: int = 0
    status: str = "queued"
    history: list[bytes] = field(default_factory=list)
    turn: Step = field(default_factory=lambda: Step(1))
    """The next model turn."""
    calls: dict[int, Call] = field(default_factory=dict)
    """The last turn's calls by step, until all of them have a result."""
    answer: Answer | None = None
    stopping: Reason | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = facts.NO_COST

    @property
    def next_step(self) -> int:
        return next((step for step, call in self.calls.items() if call.result is None), self.turn.number)


def fold(state: RunState, fact: Fact) -> None:
    """Depends on nothing but its arguments, so that replaying a log gives the state that wrote it."""
    match fact.operation:
        case facts.MODEL_COMPLETED:
            _count(state, fact)
            _take_turn(state, fact)
        case facts.TOOL_COMPLETED:
            _close_call(state, fact)
        case facts.MODEL_FAILED:
            _count(state, fact)
            _note_failure(state.turn, fact, orjson.loads(fact.body)["error"])
        case facts.TOOL_FAILED | facts.TOOL_UNKNOWN:
            call = state.calls[fact.step]
            _note_failure(call, fact, fact.body.decode())
            call.unknown = fact.operation == facts.TOOL_UNKNOWN
        case facts.QUEUED:
            state.admission, state.admitted_at = Admission.FromString(fact.body), fact.started_at
            given = state.admission.input
            state.history.append(messages.said("user", given.text or given.json))
        case facts.CLAIMED:
            state.status = "running"
        case facts.WAITING:
            state.status = fact.name
        case facts.STOPPING:
            state.stopping = Reason(fact.code, fact.body.decode())
        case facts.SUCCEEDED | facts.FAILED | facts.CANCELLED:
            state.status = fact.operation.removeprefix("run.")


def _count(state: RunState, fact: Fact) -> None:
    state.input_tokens += fact.input_tokens
    state.output_tokens += fact.output_tokens
    state.cost += fact.cost


def _note_failure(step: Step, fact: Fact, message: str) -> None:
    step.attempts, step.retry_at, step.trouble = fact.attempt, fact.retry_at, Reason(fact.code, message)


def _take_turn(state: RunState, fact: Fact) -> None:
    """A call's step comes from its position in the response, never from a provider's id or from timing."""
    turn = messages.read_turn(fact.body, fact.step)
    state.history.append(turn.message)
    for step, call in enumerate(turn.calls, fact.step + 1):
        state.calls[step] = Call(step, id=call.id, name=call.name, arguments=call.arguments)
    state.turn = Step(fact.step + 1 + len(turn.calls))
    if not turn.calls:
        state.answer = Answer(turn.text, fact.code)


def _close_call(state: RunState, fact: Fact) -> None:
    """Results enter the history in the order of the calls, whatever order they came in."""
    call, text = state.calls[fact.step], fact.body.decode()
    call.result = messages.tool_result(call.id, f"Error ({fact.code}): {text}" if fact.code else text)
    results = [call.result for call in state.calls.values() if call.result is not None]
    if len(results) == len(state.calls):
        state.history += results
        state.calls = {}
