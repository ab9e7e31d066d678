"""The trace against the record. What spans there should be comes from the record's events, never from the trace."""

from collections.abc import Iterator

from surerun_harness import tracing
from surerun_harness.evaluators.case import Case
from surerun_harness.evaluators.values import quoted
from surerun_harness.record import ExecutionRecord
from surerun_harness.redaction import CREDENTIAL
from surerun_harness.tracing import Span, Trace
from surerun_harness.verdicts import Count, Finding

_DEFECTS: dict[Count, tuple[bool, str, str]] = {
    "leaking_spans": (True, "hold a secret", "Telemetry holds no secret."),
    "contradicting_spans": (True, "contradict the journal", "The trace agrees with the journal."),
    "missing_spans": (True, "are missing", "Each event has its span, or is counted as dropped."),
    "orphan_spans": (True, "belong to no known parent", "Each span correlates with its workflow."),
    "misparented_spans": (True, "have the wrong parent", "Spans nest as their events do."),
    "duplicate_spans": (False, "came twice, and were removed by their event ids", ""),
    "dropped_spans": (False, "were dropped by the exporter", ""),
    "skewed_spans": (False, "begin before their parents, and were ordered by sequence", ""),
}
"""Whether it fails the verdict, what is said of the spans, and what was expected."""


def check(case: Case, trace: Trace) -> tuple[list[Finding], dict[Count, int]]:
    record, spans = case.record, {span.id: span for span in trace.spans}
    kept = [turn for turn, run in enumerate(record.runs) if run.telemetry.trace_id not in trace.sampled_out]
    expected = {id: parent for turn in kept for id, parent in _expected(case, turn)}
    ids = [span.id for span in trace.spans]
    found: dict[Count, list[str]] = {
        "leaking_spans": _leaking(trace, case.expected.secrets),
        "contradicting_spans": _contradicting(trace, record),
        "missing_spans": [id for id in expected if id not in spans and id not in trace.dropped],
        "orphan_spans": _orphans(trace, record, {*spans, *expected, *trace.dropped}),
        "misparented_spans": [s.id for s in trace.spans if expected.get(s.id, s.parent_id) != s.parent_id],
        "duplicate_spans": [id for n, id in enumerate(ids) if id in ids[:n]] if len(ids) > len(spans) else [],
        "dropped_spans": sorted(trace.dropped),
        "skewed_spans": [s.id for s in spans.values() if s.start_ms < spans.get(s.parent_id, s).start_ms],
    }
    findings = [
        Finding(name, "fail" if fails else "warn", f"{len(which)} span(s) {words}: {quoted(which)}.", wanted)
        for name, (fails, words, wanted) in _DEFECTS.items()
        if (which := found[name])
    ]
    for turn, run in enumerate(record.runs):
        if turn not in kept:
            wanted = "Failures, anomalies and writes are always kept."
            observed, needed = f"The trace of {run.id} was sampled out.", tracing.must_keep(record, turn)
            findings.append(Finding("sampled_out", "fail" if needed else "warn", observed, wanted))
    counts: dict[Count, int] = {name: len(which) for name, which in found.items()}
    traces = len(record.runs)
    return findings, counts | {
        "expected_spans": len(expected),
        "traces": traces,
        "sampled_out_traces": traces - len(kept),
    }


def _expected(case: Case, turn: int) -> Iterator[tuple[str, str]]:
    """Each span's id, and its parent's."""
    record, run = case.record, case.record.runs[turn].id
    yield run, ""
    for event in record.events:
        if event.turn == turn and event.operation.startswith("model."):
            yield (step := f"{run}-{event.step}"), run
            yield f"{step}/model_call/{event.attempt}", step
    for call in record.calls:
        if call.turn == turn:
            yield (id := f"{call.action_id}/tool_request"), f"{run}-{call.decision_step}"
            parts = [("argument_validation", attempt.sequence) for attempt in call.attempts[:1]]
            parts += [("tool_execution", attempt.sequence) for attempt in call.attempts if attempt.dispatched]
            parts += [("authorization", decision.sequence) for decision in case.decisions[call.action_id]]
            parts += [("approval", each.sequence) for each in record.approvals if each.action_id == call.action_id]
            parts += [("state_commit", entry.sequence) for entry in case.entries[call.action_id]]
            for kind, sequence in parts:
                yield f"{id}/{kind}/{sequence}", id


def _orphans(trace: Trace, record: ExecutionRecord, known: set[str]) -> list[str]:
    workflows = {run.telemetry.trace_id: run.telemetry.workflow_id for run in record.runs}
    return [
        span.id
        for span in trace.spans
        if (span.kind != "workflow" and span.parent_id not in known)
        or workflows.get(span.trace_id, "") != span.attributes.get("surerun.workflow_id")
    ]


def _contradicting(trace: Trace, record: ExecutionRecord) -> list[str]:
    journalled = {(entry.action_id, entry.sequence, entry.commit_status) for entry in record.journal}

    def said(span: Span) -> tuple[object, ...]:
        return span.attributes.get("surerun.operation_id"), span.sequence, span.attributes.get("surerun.commit_status")

    return [span.id for span in trace.spans if span.kind == "state_commit" and said(span) not in journalled]


def _leaking(trace: Trace, secrets: tuple[str, ...]) -> list[str]:
    def leaks(*spans: Span) -> bool:
        text = "\n".join(map(str, {value for span in spans for value in span.attributes.values()}))
        return any(secret.casefold() in text.casefold() for secret in secrets) or bool(CREDENTIAL.search(text))

    return [span.id for span in trace.spans if leaks(span)] if leaks(*trace.spans) else []
