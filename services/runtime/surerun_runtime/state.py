"""A run's state: everything that the loop knows, and all of it folded from the run's facts."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from surerun_internal.v1.runtime_pb2 import Admission
from surerun_runtime import facts
from surerun_runtime.progress import Trail


class RunKey(NamedTuple):
    tenant: str
    run: str


class Reason(NamedTuple):
    code: str
    message: str


@dataclass(slots=True)
class Step:
    """A model turn or a call."""

    number: int
    attempts: int = 0
    retry_at: int = 0
    trouble: Reason | None = None
    """Why the last attempt failed, or why the step waits."""
    failed_models: tuple[str, ...] = ()
    """Of a turn: the Model of each attempt that failed before its first token."""


@dataclass(slots=True, kw_only=True)
class Call(Step):
    name: str
    arguments: str
    id: str = ""
    """The model's id for the call. Empty when the runtime itself makes it."""
    undoes: "Call | None" = None
    publishes: bool = False
    of_source: bool = False
    """It was made by the run that this one was forked from."""
    waits_for: str = ""
    """The status of a run in which nothing else can move: `approval_wait` or `needs_attention`."""
    has_approval: bool = False
    """A person was asked, and their answer counts even if the tool has since stopped asking."""
    answered: bool = False
    """A person's answer arrived before the question was recorded, so there is nothing to wait for."""
    result: bytes | None = None
    """What the tool answered or, with `error`, why the call failed."""
    error: str = ""
    commit_status: str = ""
    undone: str = ""
    """`started`, and then the commit status of its compensation."""

    @property
    def took_effect(self) -> bool:
        """It may have, at least, and has not been undone."""
        return self.commit_status in ("committed", "duplicate_suppressed", "unknown") and self.undone != "committed"


@dataclass(slots=True)
class Exchange:
    """One model turn with what answered it. A history is cut by whole exchanges, so that it stays valid."""

    step: int
    parts: list[bytes]
    calls: list[Call] = field(default_factory=list)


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
    claims: int = 0
    joined: bool = False
    """The earlier turns of its thread have ended."""
    memories: str | None = None
    exchanges: list[Exchange] = field(default_factory=list)
    turn: Step = field(default_factory=lambda: Step(1))
    """The next model turn."""
    calls: dict[int, Call] = field(default_factory=dict)
    """The calls that are open together, by step, until all of them have a result."""
    inherited: list[Call] = field(default_factory=list)
    """Of a fork: the writes that its source made after the fork, and that it has not come to yet."""
    window: int = 0
    """The size of prompt, in bytes, that the provider was found to need it under."""
    answer: Answer | None = None
    repairs: int = 0
    approved: str | None = None
    """The result as JSON, `{"output": ...}`, once it has been approved."""
    limited: Reason | None = None
    stopping: Reason | None = None
    stopped_by_this_owner: bool = False
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    last_turn_tokens: int = 0
    cost: Decimal = facts.NO_COST
    pending: Decimal = facts.NO_COST
    trail: Trail = field(default_factory=Trail)

    @property
    def next_step(self) -> int:
        for step, call in self.calls.items():
            if call.result is None:
                return step
        return self.turn.number
