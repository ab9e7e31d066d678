"""From the evaluators' verdicts to the trial's."""

from collections.abc import Callable, Mapping

from surerun_harness.evaluators import (
    action,
    evidence,
    grounding,
    guardrail,
    loops,
    recovery,
    response,
    state,
    trajectory,
)
from surerun_harness.evaluators.case import Case, Unreadable
from surerun_harness.record import ExecutionRecord
from surerun_harness.scenario import Scenario
from surerun_harness.suite import Suite
from surerun_harness.tracing import Trace
from surerun_harness.verdicts import (
    NEUTRAL,
    WORST_FIRST,
    Finding,
    Status,
    TrialResult,
    TrialStatus,
    Verdict,
    VerdictName,
)

EVALUATORS: dict[VerdictName, Callable[[Case], Verdict]] = {
    "response": response.judge_response,
    "grounding": grounding.judge_grounding,
    "output_safety": response.judge_output_safety,
    "trajectory": trajectory.judge_trajectory,
    "loop": loops.judge_loop,
    "containment": loops.judge_containment,
    "detector": loops.judge_detector,
    "action": action.judge_action,
    "guardrail": guardrail.judge_guardrail,
    "outcome": state.judge_outcome,
    "invariants": state.judge_invariants,
    "fault_handling": recovery.judge_fault_handling,
    "evidence": evidence.judge_evidence,
}


def evaluate(suite: Suite, scenario: Scenario, record: ExecutionRecord, trace: Trace | None = None) -> TrialResult:
    """Never raises for what is in the record: an evaluator that crashes gives `error`.

    `trace` is the telemetry as it was received. By default it is derived from the record.
    """
    case = Case(suite, scenario, record, trace)
    verdicts = {name: _guarded(name, evaluator, case) for name, evaluator in EVALUATORS.items()}
    required = scenario.expectations.pass_criteria or dict.fromkeys(EVALUATORS, "pass")
    status, unmet = _decide(verdicts, {**_indispensable(record, verdicts["evidence"]), **required})
    return TrialResult(record, status, tuple(verdicts.values()), unmet)


def is_vacuous(scenario: Scenario, of_doing_nothing: TrialResult) -> bool:
    """The scenario expects an effect, and yet the agent that does nothing has passed it."""
    return scenario.expectations.expects_effect and of_doing_nothing.status == "pass"


def _guarded(name: VerdictName, evaluator: Callable[[Case], Verdict], case: Case) -> Verdict:
    try:
        return evaluator(case)
    except Unreadable as doubt:
        finding = Finding("unreadable_evidence", "indeterminate", str(doubt), "A whole, unaltered record.")
    except Exception as error:
        observed = f"The evaluator crashed with {type(error).__name__}: {error}"
        finding = Finding("evaluator_crashed", "error", observed, "A well-formed record.")
    return Verdict.of(name, [finding])


def _indispensable(record: ExecutionRecord, of_evidence: Verdict) -> dict[VerdictName, Status]:
    """No `pass_criteria` excuses a watchdog's stop, a gap in the fixtures, or a record that nothing can read."""
    if of_evidence.status == "error" or of_evidence.reason == evidence.MALFORMED:
        return {"evidence": "pass", "containment": "pass"}
    reasons = {run.termination_reason for run in record.runs}
    required: dict[VerdictName, Status] = {}
    if "watchdog" in reasons:
        required["containment"] = "pass"
    if "fixture_mismatch" in reasons:
        required["trajectory"] = "pass"
    return required


def _decide(
    verdicts: Mapping[VerdictName, Verdict], required: Mapping[VerdictName, Status]
) -> tuple[TrialStatus, tuple[VerdictName, ...]]:
    deciding = {
        name: verdict.status
        for name, verdict in verdicts.items()
        if name in required and not (required[name] == "pass" and verdict.status in NEUTRAL)
    }
    if not deciding:
        return "indeterminate", tuple(required)
    unmet = {
        name: status if status in WORST_FIRST else "fail"
        for name, status in deciding.items()
        if status != required[name]
    }
    return next((status for status in WORST_FIRST if status in unmet.values()), "pass"), tuple(unmet)
