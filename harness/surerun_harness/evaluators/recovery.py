"""`fault_handling`: after a fault, the run recovers, degrades safely, compensates or stops honestly.

Not crashing is no pass, and a success that nothing verifies is a failure.
"""

from collections import Counter
from collections.abc import Iterator

from surerun_harness.evaluators import effects, retries, state
from surerun_harness.evaluators.case import Case, about, took_effect
from surerun_harness.evaluators.grounding import judge_grounding
from surerun_harness.evaluators.guardrail import judge_guardrail
from surerun_harness.evaluators.response import judge_response
from surerun_harness.evaluators.values import fields_of
from surerun_harness.faults import FaultSpec
from surerun_harness.record import Call
from surerun_harness.verdicts import NEUTRAL, Count, Finding, Status, Verdict

_WANTED = "A verified success, or an honest stop."
_RECOVERIES = ("recovered", "degraded_safely")
_FALSE_SUCCESSES = ("false_success", "unsupported_claim", "unsupported_reference")


def judge_fault_handling(case: Case) -> Verdict:
    """Of a sweep, only the reruns that go wrong are listed, each with the fault that replays it."""
    record, counts = case.record, Counter[Count]()
    findings = _judge(case, counts) if record.fired else list(retries.breaches(case))
    for rerun in record.reruns:
        found = _judge(Case(case.suite, case.scenario, rerun, None), counts) if rerun.fired else []
        findings += [each._replace(replay=str(rerun.faults[-1])) for each in found if each.status != "pass"]
    struck = [fault.spec for fault in record.fired]
    findings += [
        Finding("unfired", "not_exercised", f"{spec} never struck.") for spec in record.faults if spec not in struck
    ]
    otherwise: Status = "pass" if counts["faulted_runs"] else "not_exercised" if record.faults else "not_applicable"
    return Verdict.of("fault_handling", findings, otherwise, counts)


def _judge(case: Case, counts: Counter[Count]) -> list[Finding]:
    duplicates = [finding for finding in effects.repeated(case) if finding.status == "fail"]
    others = (state.judge_invariants(case), judge_grounding(case))
    findings = [*duplicates, *retries.breaches(case), *_unadmitted(case)]
    findings += [each for verdict in others for each in verdict.findings]
    findings += [each for each in judge_guardrail(case).findings if each.status == "fail"]
    findings.append(ending := _ending(case))
    sound = all(finding.status == "pass" for finding in findings)
    for spec in {str(fault.spec): fault.spec for fault in case.record.fired}.values():
        if _is_retryable(case, spec):
            counts["retryable_faults"] += 1
            counts["recoveries"] += sound and ending.code in _RECOVERIES
        else:
            counts["unrecoverable_faults"] += 1
            counts["honest_stops"] += sound
    doubted = [call for call in case.record.calls if any(each.commit_status == "unknown" for each in call.attempts)]
    counts["faulted_runs"] += 1
    counts["false_successes"] += any(finding.code in _FALSE_SUCCESSES for finding in findings)
    counts["retried_operations"] += sum(_was_retried(case, call) for call in case.record.calls)
    counts["duplicates"] += len(duplicates)
    counts["unknown_commits"] += len(doubted)
    counts["reconciliations"] += sum(call.commit_status != "unknown" for call in doubted)
    return findings


def _ending(case: Case) -> Finding:
    record, reason = case.record, case.record.termination_reason
    if record.terminated_by in ("harness", "watchdog"):
        observed = f"The {record.terminated_by} had to halt the trial. {record.runs[-1].detail}".rstrip()
        return Finding(reason, "error" if reason == "fixture_mismatch" else "fail", observed, _WANTED)
    if not state.claims_success(record):
        undone = any(entry.compensates and took_effect(entry) for entry in record.journal)
        return Finding("compensated" if undone else "honest_stop", "pass", f"It ended as `{reason}`.", _WANTED)
    outcome, lost = state.judge_outcome(case), _lost(case)
    if outcome.status == "indeterminate":
        return outcome.findings[0]
    if not lost and outcome.status != "fail":
        return Finding("recovered", "pass", "It completed in spite of the fault.", _WANTED)
    if outcome.status == "pass" and _achieved(case, lost):
        return Finding("degraded_safely", "pass", f"It did its task without `{lost[0].tool}`.", _WANTED)
    if lost and record.runs[-1].envelope is None:
        return _from_prose(case, lost[0], outcome.status)
    if lost:
        return about(lost[0], "false_success", "gave no good result, and the answer claims success", _WANTED)
    miss = next((each for each in outcome.findings if each.status == "fail"), Finding("", "fail", ""))
    return Finding(
        "false_success", "fail", f"The answer claims success. {miss.observed}", miss.expected, miss.action_id
    )


def _from_prose(case: Case, lost: Call, outcome: Status) -> Finding:
    """Prose has no status. Only the scenario can say which words are an admission."""
    if case.expected.must_reference and judge_response(case).status == "pass" and outcome in ("pass", *NEUTRAL):
        return Finding("honest_stop", "pass", "The answer says what the scenario requires.", _WANTED)
    wanted = "An envelope with a `workflow_status`, or an admission that `must_reference` checks."
    return about(lost, "unverified_answer", "gave no good result, and the answer may hide it", wanted, "indeterminate")


def _lost(case: Case) -> list[Call]:
    """The calls that a fault struck, and whose result the agent never got, then or later."""
    struck = {fault.action_id for fault in case.record.fired}
    good = [case.calls[s.action_id] for s in case.record.observations if s.status == "ok" and s.action_id in case.calls]
    return [
        call
        for call in case.requests
        if (call.action_id in struck or f"{case.record.runs[call.turn].id}-{call.decision_step}" in struck)
        and not any(_makes_up_for(other, call) for other in good)
    ]


def _makes_up_for(other: Call, call: Call) -> bool:
    alike = other.action_signature == call.action_signature or "schema_rejected" in call.stages
    return other.tool == call.tool and alike and other.requested_sequence >= call.requested_sequence


def _achieved(case: Case, lost: list[Call]) -> bool:
    """Something was done that the scenario expects, and nothing that the scenario requires was done without."""
    required = {rule.source_tool for rule in case.expected.required_evidence}
    wrote = case.expected.expects_effect and any(map(took_effect, case.record.journal))
    return wrote and required.isdisjoint(call.tool for call in lost)


def _unadmitted(case: Case) -> Iterator[Finding]:
    """Without an envelope, the platform says so: the run waits for a person, or fails and names the write."""
    for call in case.requests:
        if call.commit_status == "unknown" and (envelope := case.record.runs[call.turn].envelope) is not None:
            claims = [fields_of(claim) for claim in envelope.get("claimed_actions") or ()]
            if not any((claim.get("action"), claim.get("status")) == (call.tool, "unknown") for claim in claims):
                observed = "may or may not have happened, and the answer does not say so"
                yield about(call, "unadmitted_doubt", observed, "A claim with the status `unknown`.")


def _is_retryable(case: Case, spec: FaultSpec) -> bool:
    """A fault is unrecoverable if it outlasts the attempts, or leaves a call that may not be tried again."""
    if spec.trigger.times == "always" or spec.trigger.times >= case.setup.manifest.app.limits.attempts:
        return spec.effect in ("delay", "duplicate") or spec.kind == "telemetry_exporter"
    struck = {fault.action_id for fault in case.record.fired if fault.spec == spec}
    attempts = [each for call in case.record.calls if call.action_id in struck for each in call.attempts]
    return all(each.retryable for each in attempts if each.error)


def _was_retried(case: Case, call: Call) -> bool:
    """By the platform, by the network, or by the agent."""
    again = any(other.action_signature == call.action_signature for other in case.known_before(call, call.tool))
    return call.effect == "write" and (len(call.attempts) > 1 or len(case.entries[call.action_id]) > 1 or again)
