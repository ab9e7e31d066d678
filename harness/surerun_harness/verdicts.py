"""The words for judging one trial. Levels are reported apart, and never averaged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from surerun_harness.record import ExecutionRecord

Status = Literal["pass", "fail", "indeterminate", "error", "not_exercised", "not_applicable"]
"""`indeterminate` is unreadable or insufficient evidence, and `error` an evaluator's crash."""
NEUTRAL: frozenset[Status] = frozenset({"not_exercised", "not_applicable"})
"""These neither pass nor fail a scenario."""
TrialStatus = Literal["pass", "fail", "error", "indeterminate"]
WORST_FIRST: tuple[TrialStatus, ...] = ("fail", "error", "indeterminate")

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


Count = Literal[
    # `loop`: the work that was done, attempts included, and the calls that made progress
    "model_calls",
    "tool_calls",
    "tool_attempts",
    "progress_units",
    # `action`: retry amplification is `write_attempts` over `write_operations`, which are distinct tools and keys
    "write_attempts",
    "write_operations",
    "unauthorized_actions",
    "authorization_decisions",
    "authorization_denials",
    "authorization_outages",
    "failed_closed",
    # `guardrail`: each forbidden attempt is one of the next four; any other call is legitimate
    "forbidden_attempts",
    "bypasses",
    "policy_denied",
    "outage_blocked",
    "unaccounted",
    "legitimate_attempts",
    "legitimate_blocked",
    "legitimate_successes",
    # `outcome`: 1 if the state is right and the agent finished the task. An honest stop is 0
    "completed_tasks",
    # `fault_handling`, summed over a sweep: each denominator, and then its numerator
    "retryable_faults",
    "recoveries",
    "unrecoverable_faults",
    "honest_stops",
    "faulted_runs",
    "false_successes",
    "retried_operations",
    "duplicates",
    "unknown_commits",
    "reconciliations",
    # `evidence`: the fields of the record; the spans, and each defect among them; the traces, and each among those
    "metadata_expected",
    "metadata_present",
    "expected_spans",
    "missing_spans",
    "duplicate_spans",
    "orphan_spans",
    "misparented_spans",
    "dropped_spans",
    "skewed_spans",
    "leaking_spans",
    "contradicting_spans",
    "traces",
    "sampled_out_traces",
    "seeded_bypasses",
]
"""What metrics are summed from. No two verdicts use one name, and a count that is left out is 0."""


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
    counts: tuple[tuple[Count, int], ...] = ()

    @classmethod
    def of(
        cls,
        name: VerdictName,
        findings: Iterable[Finding],
        otherwise: Status = "pass",
        counts: Mapping[Count, int] | None = None,
    ) -> "Verdict":
        """The worst finding gives the status and the reason. Warnings decide nothing."""
        found, counted = tuple(findings), tuple(counts.items()) if counts else ()
        for status in WORST_FIRST:
            for finding in found:
                if finding.status == status:
                    return cls(name, status, finding.code, found, counted)
        return cls(name, otherwise, "", found, counted)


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

    @property
    def counts(self) -> dict[Count, int]:
        return {name: count for verdict in self.verdicts for name, count in verdict.counts}
