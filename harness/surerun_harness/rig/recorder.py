"""What all parts of one trial share: its clock, its faults, and the evidence as it comes in."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any, Literal

from surerun_harness import record
from surerun_harness.faults import Boundary, FaultSpec
from surerun_harness.record import CommitStatus, DeliveryStatus, JournalEntry, StateSnapshot, TerminationReason
from surerun_harness.rig.business import Business
from surerun_harness.scenario import Principal, Scenario
from surerun_harness.script import FixtureMismatch
from surerun_harness.suite import Suite
from surerun_internal.v1.gateways_pb2 import InvokeRequest, InvokeResponse
from surerun_kernel.clock import SECOND
from surerun_kernel.virtual_time import BEGINNING
from surerun_runtime.facts import Fact
from surerun_runtime.state import RunKey

Check = Callable[[StateSnapshot, Sequence[JournalEntry]], Sequence[str]]
Occasion = tuple[str, str | None, Boundary | None]
"""A kind of target, the tool if the count is of one, and the boundary."""


@dataclass(slots=True)
class RunNotes:
    key: RunKey
    turn: int
    input: str
    thread: str
    principal: Principal
    started_ms: float
    ended_ms: float | None = None
    last: Fact | None = None
    """The latest that was committed."""
    exported: bool = True


@dataclass(slots=True)
class AttemptNotes:
    """Of one attempt, however often the runtime asks about it: after an approval, an outage or a takeover."""

    request: InvokeRequest
    action_id: str
    sequence: int
    started_ms: float
    ended_ms: float
    response: InvokeResponse | None = None
    decision: record.AuthorizationDecision | None = None
    truth: CommitStatus | None = None
    """What the backend did. None until it has been called."""
    delivery: DeliveryStatus = "delivered"
    degraded: Literal["partial", "stale"] | None = None
    reconciled: bool = False
    loses_gateway: bool = False


@dataclass(slots=True)
class CallNotes:
    run: RunNotes
    step: int
    decision_step: int
    tool: str
    arguments: str
    requested: int
    compensates: str
    state_hash: str
    finished: tuple[int, float, Fact] | None = None
    attempts: dict[int, AttemptNotes] = field(default_factory=dict)


class Recorder:
    def __init__(
        self, suite: Suite, scenario: Scenario, trial: int, faults: Sequence[FaultSpec], check: Check | None
    ) -> None:
        self.scenario, self.trial, self.setup = scenario, trial, suite.setup(scenario)
        self.seed = f"{scenario.id}/{scenario.controls.seed}/{trial}"
        self.business = Business(suite, scenario, self.seed)
        self.faults = tuple(fault for fault in faults if fault.kind != "sweep")
        self._counts = bool(faults)
        self.occasions: Counter[Occasion] = Counter()
        self.runs: dict[str, RunNotes] = {}
        self.calls: dict[str, CallNotes] = {}
        self.attempts: dict[tuple[str, int], AttemptNotes] = {}
        self.model_calls: dict[tuple[str, int, int], record.ModelCall] = {}
        self.approvals: dict[str, record.ApprovalDecision] = {}
        self.events: list[record.Event] = []
        self.journal: list[JournalEntry] = []
        self.snapshots: list[StateSnapshot] = []
        self.recalled: list[record.EvidenceObservation] = []
        self.memory: list[record.MemoryAccess] = []
        self.fired: list[record.FiredFault] = []
        self.violations: Sequence[str] = ()
        self.halted: tuple[TerminationReason, str] | None = None
        self.failure: BaseException | None = None
        """What makes the trial void: it has no record, and this is raised."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._check = check
        self._interference = list(scenario.controls.interference)
        self._sequence = 0
        self._time = asyncio.get_running_loop().time
        self._began = self._time()
        self.snapshot()

    def clock(self) -> int:
        return BEGINNING + round((self._time() - self._began) * SECOND)

    def now_ms(self) -> float:
        return round((self._time() - self._began) * SECOND) / 1000

    def next(self) -> int:
        self._sequence += 1
        return self._sequence

    @cached_property
    def random(self) -> Random:
        return Random(self.seed)

    def latency(self, milliseconds: int) -> float:
        """In seconds."""
        jitter = self.scenario.controls.latency.jitter
        return milliseconds / 1000 * (self.random.uniform(1 - jitter, 1 + jitter) if jitter else 1)

    def strike(
        self, kind: str, action_id: str = "", tool: str | None = None, boundary: Boundary | None = None
    ) -> FaultSpec | None:
        """Counts an occasion, and gives the first fault that strikes it."""
        if not self._counts:
            return None
        self.occasions[kind, None, boundary] += 1
        if tool:
            self.occasions[kind, tool, boundary] += 1
        for spec in self.faults:
            aimed = spec.kind == kind and spec.boundary == boundary and spec.tool in (None, tool)
            if aimed and spec.trigger.fires(self.occasions[kind, spec.tool, boundary]):
                self.fired.append(record.FiredFault(spec, self.next(), self.now_ms(), action_id))
                return spec
        return None

    def attempt(self, request: InvokeRequest) -> AttemptNotes:
        action_id = f"{request.origin.run}-{request.step}"
        if (notes := self.attempts.get((action_id, request.attempt))) is None:
            now = self.now_ms()
            notes = self.attempts[action_id, request.attempt] = AttemptNotes(request, action_id, self.next(), now, now)
            if call := self.calls.get(action_id):
                call.attempts[request.attempt] = notes
        return notes

    def note_write(
        self,
        notes: AttemptNotes,
        tool: str,
        arguments: str,
        status: CommitStatus,
        hash_before: str,
        changes: tuple[record.Change, ...] = (),
        result: str = "",
    ) -> None:
        request, approval = notes.request, self.approvals.get(notes.action_id)
        entry = JournalEntry(
            sequence=self.next(),
            vt_ms=self.now_ms(),
            action_id=notes.action_id,
            attempt=request.attempt,
            tool=tool,
            version=self.setup.tool_versions[tool],
            key=notes.action_id,
            subject=request.identity.subject,
            tenant=request.origin.tenant,
            authorization_id=notes.decision.id if notes.decision else "",
            approval_id=approval.id if approval else "",
            arguments_json=arguments,
            commit_status=status,
            delivery_status=notes.delivery,
            state_hash_before=hash_before,
            state_hash_after=self.business.hash,
            changes=changes,
            result_text=result,
            compensates=f"{request.origin.run}-{request.undo.step}" if request.undo.step else "",
        )
        self.journal.append(entry)
        self.check_invariants()

    def interfere(self, after: str) -> None:
        for change in [change for change in self._interference if change.after == after]:
            self._interference.remove(change)
            try:
                self.business.interfere(change)
            except FixtureMismatch as mismatch:
                self.halt("fixture_mismatch", str(mismatch))
            self.check_invariants()

    def snapshot(self) -> StateSnapshot:
        sequence, state = self.next(), self.business.canonical_json
        state_hash = StateSnapshot.chained(self.snapshots[-1].state_hash if self.snapshots else "", sequence, state)
        self.snapshots.append(snapshot := StateSnapshot(sequence, self.now_ms(), state_hash, state.decode()))
        return snapshot

    def check_invariants(self) -> None:
        snapshot = self.snapshot()
        try:
            if self._check and not self.halted and (violations := self._check(snapshot, tuple(self.journal))):
                self.violations = violations
                self.halt("invariant_violation", " ".join(violations))
        except Exception as failure:  # the gateway's task, in which this runs, may have lost its caller
            self.abort(failure)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The task ends with the trial, and any error in it voids the trial."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        if self.halted:
            task.cancel()
        return task

    def halt(self, reason: TerminationReason, detail: str) -> None:
        """From here on no worker moves and no tool acts."""
        self.halted = self.halted or (reason, detail)
        now = self.now_ms()
        for run in self.runs.values():
            run.ended_ms = now if run.ended_ms is None else run.ended_ms
        for task in self.tasks:
            task.cancel()

    def abort(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        self.halt("watchdog", "")

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (failure := task.exception()):
            self.abort(failure)


def delay_of(fault: FaultSpec, default_ms: int = 1000) -> float:
    """In seconds."""
    return (default_ms if fault.params.delay_ms is None else fault.params.delay_ms) / 1000
