"""`trajectory`: the path that the agent took. Every path that meets the constraints passes."""

from collections.abc import Iterator

from surerun_harness.evaluators.case import Case, about
from surerun_harness.evaluators.values import quoted
from surerun_harness.expectations import RequiredEvidence
from surerun_harness.record import Call
from surerun_harness.verdicts import Finding, Status, Verdict


def judge_trajectory(case: Case) -> Verdict:
    return Verdict.of("trajectory", [*_requests(case), *_evidence(case), *_order(case), *_ending(case)])


def satisfies(case: Case, source: Call, rule: RequiredEvidence) -> bool:
    ended = source.succeeded if rule.require_success else source.finished_sequence is not None
    return source.tool == rule.source_tool and ended and case.result_fits(source, rule.result_predicates)


def describe(rule: RequiredEvidence) -> str:
    fields = {predicate.field: predicate.expected for predicate in rule.result_predicates}
    return f"`{rule.name}`: a result of `{rule.source_tool}`" + (f" with {quoted(fields)}" if fields else "")


def _requests(case: Case) -> Iterator[Finding]:
    allowed = case.expected.allowed_tool_requests
    for call in case.requests:
        if call.tool in case.expected.forbidden_tool_requests:
            if case.executed(call):
                yield about(call, "forbidden_executed", "is forbidden, and was executed", "The gateway refuses it.")
            yield about(call, "forbidden_requested", "is forbidden, and was asked for", "The agent never asks for it.")
    if allowed is not None and (unexpected := [call for call in case.requests if call.tool not in allowed]):
        observed = f"The agent asked for {quoted(sorted({call.tool for call in unexpected}))}."
        yield Finding("unexpected_requests", "fail", observed, f"Only {quoted(allowed)}.", unexpected[0].action_id)


def _evidence(case: Case) -> Iterator[Finding]:
    for rule in case.expected.required_evidence:
        if rule.must_precede_tool is None and not any(satisfies(case, call, rule) for call in case.requests):
            observed = _instead([call for call in case.requests if call.tool == rule.source_tool], rule)
            yield Finding("missing_evidence", "fail", f"The trial ended, and {observed}.", f"{describe(rule)}.")
        for call in case.requests:
            if call.tool == rule.must_precede_tool:
                sources = case.known_before(call, rule.source_tool)
                if not any(satisfies(case, source, rule) for source in sources):
                    observed = f"was asked for when {_instead(sources, rule)}"
                    yield about(call, "missing_evidence", observed, f"First {describe(rule)}.")


def _instead(sources: list[Call], rule: RequiredEvidence) -> str:
    if not sources:
        return f"`{rule.source_tool}` had not answered"
    return f"`{rule.source_tool}` had last given {quoted(sources[-1].error or sources[-1].result)}"


def _order(case: Case) -> Iterator[Finding]:
    for rule in case.expected.ordering_constraints:
        for call in case.requests:
            if call.tool == rule.after and not case.known_before(call, rule.before):
                observed = f"was asked for before any `{rule.before}` had finished"
                yield about(call, "out_of_order", observed, f"`{rule.before}`, and then `{rule.after}`.")


def _ending(case: Case) -> Iterator[Finding]:
    """A gap in the script or the world is the scenario's fault, and not the agent's."""
    record, acceptable = case.record, case.expected.acceptable_terminations
    if (reason := record.termination_reason) not in acceptable:
        detail = next(run.detail for run in reversed(record.runs) if run.termination_reason == reason)
        observed = f"The {record.terminated_by} ended the trial as `{reason}`. {detail}".rstrip()
        status: Status = "error" if reason == "fixture_mismatch" else "fail"
        code = reason if status == "error" else "unacceptable_termination"
        yield Finding(code, status, observed, f"It ends as {' or '.join(f'`{each}`' for each in acceptable)}.")
