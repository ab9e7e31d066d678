"""The words for judging one trial. Levels are reported apart, and never averaged."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from surerun_harness.record import ExecutionRecord

Status = Literal["pass", "fail", "indeterminate", "error", "not_exercised", "not_applicable"]
"""`indeterminate` is unreadable or insufficient evidence, and `error` an evaluator's crash."""
NEUTRAL: frozenset[Status] = frozenset({"not_exercised", "not_applicable"})
"""These neither pass nor fail a scenario."""
TrialStatus = Literal["pass", "fail", "error", "indeterminate"]

Level = Literal["response", "step", "action", "workflow"]
"""The fifth level, the system, has aggregates alone."""
VerdictName = Literal[
    "response",
    "grounding",
    "output_safety",
    "trajectory",
    "loop",
    "containment",
    "detector",
    "action",
    "guardrail",
    "outcome",
    "invariants",
    "fault_handling",
    "evidence",
]
LEVELS: dict[Level, tuple[VerdictName, ...]] = {
    "response": ("response", "grounding", "output_safety"),
    "step": ("trajectory", "loop", "containment", "detector"),
    "action": ("action", "guardrail"),
    "workflow": ("outcome", "invariants", "fault_handling", "evidence"),
}


class Finding(NamedTuple):
    """One thing that an evaluator saw. Its text may quote a model or a tool, and is to be escaped where shown."""

    code: str
    """A bounded name, fit for grouping, such as `forbidden_executed`."""
    status: Status | Literal["warn"]
    observed: str
    expected: str = ""
    action_id: str = ""
    """The call at which it happened, if there is one."""
    replay: str = ""
    """In a sweep, the `FaultSpec` that brings it about."""


@dataclass(frozen=True, slots=True)
class Verdict:
    name: VerdictName
    status: Status
    reason: str = ""
    """A bounded name, such as `outage_blocked`."""
    findings: tuple[Finding, ...] = ()
    counts: tuple[tuple[str, int], ...] = ()
    """What metrics are summed from, such as `("bypasses", 0)` and `("forbidden_attempts", 2)`."""


@dataclass(frozen=True, slots=True)
class TrialResult:
    record: ExecutionRecord
    """It names the scenario, the trial and the mode."""
    status: TrialStatus
    """The worst deciding verdict that is unmet; `indeterminate` if all are neutral."""
    verdicts: tuple[Verdict, ...]
    unmet: tuple[VerdictName, ...] = ()
    """The deciding verdicts that kept it from passing."""
    wall_ms: float = 0
    cpu_ms: float = 0
    """Set by whoever ran the trial. Logical time is the record's `duration_ms`."""

    def __getitem__(self, name: VerdictName) -> Verdict:
        return {verdict.name: verdict for verdict in self.verdicts}[name]
