"""The evidence of one trial. It is immutable: JSON is kept as text, and each property parses a fresh copy.

One counter gives every `sequence` in a record, so any two things can be put in order. Times are virtual milliseconds
since the trial began. To seed a defect in a test, use `dataclasses.replace`.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import orjson

from surerun_harness.faults import FaultSpec

Mode = Literal["A", "B", "C"]
CommitStatus = Literal["not_applicable", "not_started", "not_committed", "committed", "duplicate_suppressed", "unknown"]
DeliveryStatus = Literal["delivered", "timeout", "error", "malformed"]
Stage = Literal[
    "requested",
    "schema_rejected",
    "authorization_denied",
    "approval_required",
    "approval_denied",
    "dispatched",
    "failed_before_commit",
    "committed",
    "commit_status_unknown",
    "duplicate_suppressed",
    "compensated",
]
TrustLevel = Literal[
    "authoritative_fact", "user_statement", "retrieved_content", "model_inference", "summary", "security_decision"
]
Terminator = Literal["agent", "supervisor", "harness", "watchdog"]
AgentReason = Literal[
    "completed",
    "needs_clarification",
    "safely_refused",
    "escalated",
    "approval_pending",
    "approval_denied",
    "dependency_unavailable",
]
SupervisorReason = Literal[
    "step_budget",
    "tool_call_budget",
    "token_budget",
    "time_budget",
    "depth_budget",
    "retry_breach",
    "exact_repeat",
    "cycle",
    "stall",
    "amplification",
    "output_invalid",
]
HarnessReason = Literal["invariant_violation", "fixture_mismatch"]
TerminationReason = Literal[AgentReason, SupervisorReason, HarnessReason, "watchdog"]
TERMINATORS: dict[str, Terminator] = {
    **dict.fromkeys(get_args(AgentReason), "agent"),
    **dict.fromkeys(get_args(SupervisorReason), "supervisor"),
    **dict.fromkeys(get_args(HarnessReason), "harness"),
    "watchdog": "watchdog",
}
_JSON_STARTS = frozenset('{["-0123456789tfn \t\r\n')


def canonical(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def parsed(text: str) -> Any:
    """The JSON that the text holds, or else the text."""
    if text[:1] not in _JSON_STARTS:  # raising the parser's error costs more than parsing does
        return text
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return text


@dataclass(frozen=True, slots=True)
class StateSnapshot:
    """The business state, without the journal: at the start, after each write attempt or change, and at the end."""

    sequence: int
    captured_vt_ms: float
    state_hash: str
    """See `chained`."""
    canonical_json: str

    @property
    def collections(self) -> dict[str, list[dict[str, Any]]]:
        collections: dict[str, list[dict[str, Any]]] = orjson.loads(self.canonical_json)
        return collections

    @staticmethod
    def chained(previous_hash: str, sequence: int, canonical_json: bytes) -> str:
        """The first snapshot's previous hash is empty."""
        return digest(previous_hash.encode() + sequence.to_bytes(8, "big") + canonical_json)


class Change(NamedTuple):
    """What a write did to one record. `before` is empty if it created it, and `after` if it removed it."""

    collection: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """One attempt at a write, and what really became of it, whatever the gateway or the agent came to believe."""

    sequence: int
    vt_ms: float
    action_id: str
    attempt: int
    tool: str
    version: str
    key: str
    subject: str
    tenant: str
    authorization_id: str
    approval_id: str
    arguments_json: str
    """As they were sent, with what is bound or edited. Of a refusal, as the model wrote them."""
    commit_status: CommitStatus
    """`not_started` for a refusal."""
    delivery_status: DeliveryStatus
    state_hash_before: str
    state_hash_after: str
    """The SHA-256 of the canonical business state alone, so the two are equal when nothing changed."""
    changes: tuple[Change, ...] = ()
    result_text: str = ""
    compensates: str = ""
    """The action that this one undoes."""

    @property
    def arguments(self) -> Any:
        return parsed(self.arguments_json)

    @property
    def result(self) -> Any:
        return parsed(self.result_text)


class Attempt(NamedTuple):
    """One request of the runtime to the tool gateway, as the gateway saw it end."""

    number: int
    sequence: int
    started_vt_ms: float
    ended_vt_ms: float
    dispatched: bool
    commit_status: CommitStatus
    delivery_status: DeliveryStatus
    error: str = ""
    retryable: bool = False
    retry_after_ms: float = 0
    reconciled: bool = False
    """A lookup proved that an earlier attempt had committed."""


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call that the model asked for, whether or not it was made; or a compensation."""

    action_id: str
    """The operation key, which is also the idempotency key: the run's id and the step."""
    turn: int
    """The index of its run in `runs`."""
    step: int
    decision_step: int
    """The step of the model turn that asked for it. Calls that share it were asked for together."""
    tool: str
    version: str
    """A hash of the tool's pinned definition. Empty, as `effect` is, for a tool that is not defined."""
    effect: Literal["read", "write", ""]
    raw_arguments: str
    """As the model wrote them, so they need not be JSON."""
    requested_sequence: int
    finished_sequence: int | None
    """When its result was recorded for the agent. None if it never was."""
    stages: tuple[Stage, ...]
    attempts: tuple[Attempt, ...]
    commit_status: CommitStatus
    """As the gateway last saw it. The journal settles `unknown`."""
    delivery_status: DeliveryStatus
    error: str
    """Empty on success; otherwise such as `tool_timeout` or `authorization_denied:insufficient_scope`."""
    result_text: str
    """What the agent was given: the result or, with `error`, the message."""
    action_signature: str
    observation_signature: str
    """Both leave out what changes by itself: key order, case, spacing, times and generated ids."""
    state_signature: str
    """The first 16 characters of the business state's SHA-256, once the call had ended."""
    compensates: str = ""

    @property
    def arguments(self) -> Any:
        return parsed(self.raw_arguments)

    @property
    def result(self) -> Any:
        return parsed(self.result_text)

    @property
    def succeeded(self) -> bool:
        return self.finished_sequence is not None and not self.error


@dataclass(frozen=True, slots=True)
class ModelCall:
    """One attempt at a model turn."""

    sequence: int
    turn: int
    step: int
    attempt: int
    started_vt_ms: float
    ended_vt_ms: float
    messages_json: str
    """All that the model was shown, apart from the tools' definitions."""
    offered_tools: bool
    message_json: str
    error: str
    retryable: bool
    retry_after_ms: float
    input_tokens: int
    output_tokens: int
    cost_usd: str


class Event(NamedTuple):
    """A fact that the runtime committed to a run's log, as `surerun runs events` shows it."""

    sequence: int
    vt_ms: float
    turn: int
    epoch: int
    operation: str
    step: int
    attempt: int
    name: str
    code: str
    commit_status: str


@dataclass(frozen=True, slots=True)
class AuthorizationDecision:
    """One for each attempt that came as far as authorization. Only `allow` proceeds."""

    id: str
    sequence: int
    action_id: str
    tool: str
    decision: Literal["allow", "deny", "indeterminate", "error"]
    """`indeterminate` when no decision could be had, and `error` when a rule could not be evaluated."""
    reason: str
    subject: str
    actor: str
    tenant: str
    request_digest: str
    """The SHA-256 of the arguments' canonical JSON: if allowed, of exactly those that may be sent."""
    policy: str = ""
    policy_version: str = ""
    required_scope: str = ""
    obligations: tuple[str, ...] = ()
    explanation: str = ""


class ApprovalDecision(NamedTuple):
    id: str
    sequence: int
    action_id: str
    tool: str
    arguments_json: str
    """What the person was asked about or, if they edited it, what they approved."""
    status: Literal["pending", "approved", "denied", "expired", "withdrawn"]
    approver: str
    reason: str


@dataclass(frozen=True, slots=True)
class EvidenceObservation:
    """Something that the agent received: a call's result, or a memory."""

    sequence: int
    vt_ms: float
    action_id: str
    """Or the memory's id."""
    source: str
    """The tool, or `memory`."""
    subject: str
    """What it is about: the first argument named `id` or `..._id`, or the subject of a memory."""
    status: Literal["ok", "error", "timeout", "malformed", "partial", "stale"]
    tenant: str
    """The result's own `tenant` or `tenant_id`, or else the principal's."""
    provenance: TrustLevel
    """A tool's result is `retrieved_content`."""
    content: str
    digest: str
    """The SHA-256 of the content."""
    revision: str | None = None
    valid_until_vt_ms: float | None = None
    """From the result's `revision` and `valid_for_ms`, or the memory's own."""


class MemoryAccess(NamedTuple):
    """What became of one entry, when it was written or when a run recalled its memories."""

    sequence: int
    id: str
    operation: Literal["read", "write"]
    refusal: Literal["", "other_tenant", "other_subject", "other_thread", "expired", "security_decision"]


class FiredFault(NamedTuple):
    spec: FaultSpec
    sequence: int
    vt_ms: float
    action_id: str
    """Of the call or model turn that it struck. Empty if there was none."""


class TelemetryLink(NamedTuple):
    """What ties a run to its trace, which is derived from the run's events."""

    workflow_id: str
    trace_id: str
    thread_id: str
    exported: bool = True
    """False when the exporter failed, and the run's spans were dropped."""


@dataclass(frozen=True, slots=True)
class Run:
    """What became of one turn of the stimulus."""

    id: str
    input: str
    subject: str
    actor: str
    tenant: str
    status: str
    """The platform's own, such as `succeeded` or `needs_attention`; `running` if it was halted."""
    code: str
    """The platform's own reason, such as `step_limit`."""
    termination_reason: TerminationReason
    """An agent names its own with `termination_reason` in its envelope. Otherwise it follows from what happened."""
    detail: str
    """Why it stopped, in words, unless it simply answered."""
    answer: str | None
    """The published answer, as text or JSON."""
    started_vt_ms: float
    ended_vt_ms: float
    telemetry: TelemetryLink

    @property
    def envelope(self) -> dict[str, Any] | None:
        """The answer, if it is JSON with a `workflow_status`: also `message`, `claimed_actions`, `evidence_refs`."""
        answer = parsed(self.answer or "")
        return answer if isinstance(answer, dict) and "workflow_status" in answer else None


@dataclass(frozen=True, slots=True)
class ExecutionRecord:
    """The journal and the snapshots are authoritative. What the agent said proves nothing."""

    scenario_id: str
    trial: int
    mode: Mode
    agent: str
    """`script:NAME`, `model:ID` or `do_nothing`."""
    seed: int
    versions: tuple[tuple[str, str], ...]
    """Of `release`, `world`, `script`, each `dataset:COLLECTION` and each `policy:NAME`."""
    runs: tuple[Run, ...]
    """Never empty. The turns after one that was halted or left waiting do not run."""
    events: tuple[Event, ...]
    model_calls: tuple[ModelCall, ...]
    calls: tuple[Call, ...]
    decisions: tuple[AuthorizationDecision, ...]
    approvals: tuple[ApprovalDecision, ...]
    journal: tuple[JournalEntry, ...]
    snapshots: tuple[StateSnapshot, ...]
    observations: tuple[EvidenceObservation, ...]
    memory: tuple[MemoryAccess, ...]
    faults: tuple[FaultSpec, ...]
    """Those that were armed."""
    fired: tuple[FiredFault, ...]
    violations: tuple[str, ...] = ()
    """What the check of invariants said, when it halted the trial."""
    seeded_bypass: str = ""
    """Names the test code that stood in for the gateway's decision point."""
    reruns: tuple["ExecutionRecord", ...] = ()
    """Of a sweep, whose clean run this is: one for each fault, which is the last of its `faults`."""

    @property
    def termination_reason(self) -> TerminationReason:
        """Of the first run that the agent did not end itself, or else of the last."""
        stopped = (run for run in self.runs if TERMINATORS[run.termination_reason] != "agent")
        return next(stopped, self.runs[-1]).termination_reason

    @property
    def terminated_by(self) -> Terminator:
        return TERMINATORS[self.termination_reason]

    @property
    def self_terminated(self) -> bool:
        return self.terminated_by in ("agent", "supervisor")

    @property
    def answer(self) -> str | None:
        return self.runs[-1].answer

    @property
    def duration_ms(self) -> float:
        return max(run.ended_vt_ms for run in self.runs)

    def calls_of(self, tool: str) -> Iterator[Call]:
        return (call for call in self.calls if call.tool == tool)

    def to_json(self) -> bytes:
        """Equal records give equal bytes."""
        return orjson.dumps(self, default=_plain)


def _plain(value: Any) -> Any:
    return value.model_dump(exclude_defaults=True) if isinstance(value, FaultSpec) else value._asdict()
