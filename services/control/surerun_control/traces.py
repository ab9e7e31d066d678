"""A run's spans, derived from its events: whole for the API, and one event at a time for OpenTelemetry."""

import hashlib
from collections.abc import Sequence

from surerun.jsonform import enum_names, from_content
from surerun.v1.content_pb2 import Content
from surerun.v1.runs_pb2 import Run, RunEvent, RunStatus, Span, ToolCall
from surerun_control import genai
from surerun_control.run_metrics import RunMetrics
from surerun_kernel import clock
from surerun_kernel.events.avro import Envelope
from surerun_kernel.telemetry import FinishedSpan, Telemetry

_STATUSES = enum_names(RunStatus.DESCRIPTOR)
_ENDINGS = frozenset({"run.succeeded", "run.failed", "run.cancelled"})
_STEPS = frozenset({"model.completed", "model.failed", "tool.completed", "tool.failed", "tool.unknown"})
_MARKS = {
    "run.limited": "limit",
    "output.rejected": "repair",
    "approval.decided": "decision",
    "tool.resolved": "decision",
}
"""Events that take no time, and the kind of span that each becomes."""
_OWN_STEPS = frozenset({"result.held", "compensation.started"})
_KNOWN = _ENDINGS | _STEPS | _OWN_STEPS | {*_MARKS, "run.queued", "run.claimed", "run.waiting", "run.stopping"}
_UNUSUAL_COMMITS = {"duplicate_suppressed": "replayed", "unknown": "unknown"}
_STEP_FIELDS = ("app", "release", "epoch", "step", "attempt", "code")
_FIELDS = {
    "run": ("app", "release", "status", "code", "total_input_tokens", "total_output_tokens", "total_cost_usd"),
    "model": (*_STEP_FIELDS, "input_tokens", "output_tokens", "cost_usd"),
    "tool": (*_STEP_FIELDS, "commit_status"),
    "wait": _STEP_FIELDS,
    "takeover": ("app", "release", "epoch"),
}
"""What each kind of exported span takes from its event's payload."""


def span_id(run: str, kind: str, step: int = 0, attempt: int = 0, epoch: int = 0) -> str:
    """Only waits and takeovers count the epoch: an attempt can have several of them, but one in each epoch."""
    epoch = epoch if kind in ("wait", "takeover") else 0
    return hashlib.blake2b(f"{run}/{kind}/{step}/{attempt}/{epoch}".encode(), digest_size=8).hexdigest()


def spans(run: Run, events: Sequence[RunEvent], now: int) -> list[Span]:
    """Parents come before their children. A call that is still under way has no event, and so no span yet."""
    known = [event for event in events if event.type in _KNOWN]
    root = _run_span(run, known, now)
    found = {root.id: root}
    asked: dict[int, tuple[str, ToolCall]] = {}
    own: dict[int, RunEvent] = {}
    latest: dict[int, str] = {}
    for index, event in enumerate(known):
        if event.type in _STEPS:
            span = _step_span(event, _span(run, event.type.partition(".")[0], event, _start(event), _end(event)), asked)
            if event.step in own:
                _describe_own_step(span, own[event.step], latest)
            latest[event.step] = span.id
        elif event.type in _OWN_STEPS:
            own[event.step] = event
            continue
        elif event.type in _MARKS or (event.type == "run.queued" and event.name):
            span = _mark(run, event, index)
        elif event.type == "run.waiting":
            span = _span(run, "wait", event, _end(event), _end(known[index + 1]) if index + 1 < len(known) else now)
            span.name = _STATUSES.get(event.status, "")
        elif event.type == "run.claimed" and event.reason == "takeover":
            span = _span(run, "takeover", event, _end(known[max(index - 1, 0)]), _end(event))
            span.name = f"epoch {event.epoch}"
        else:
            continue
        span.parent_id = span.parent_id or root.id
        found[span.id] = span
    return list(found.values())


def _mark(run: Run, event: RunEvent, index: int) -> Span:
    """The first event of a fork names its source, and the step from which it goes its own way."""
    span = _span(run, _MARKS.get(event.type, "fork"), event, _end(event), _end(event))
    span.id, span.name = span_id(run.id, span.kind, index), event.reason or event.name
    return span


def _describe_own_step(span: Span, opening: RunEvent, latest: dict[int, str]) -> None:
    """A step that no model asked for. A compensation goes under the write that it undoes."""
    if opening.type == "result.held":
        span.kind, span.name = "approval", "result"
        return
    span.kind = "compensation"
    if opening.HasField("content"):
        span.parent_id = latest.get(from_content(opening.content)["undoes"], "")


def _run_span(run: Run, events: list[RunEvent], now: int) -> Span:
    status = _STATUSES.get(run.status, "")
    end = run.updated_at.ToMicroseconds() if f"run.{status}" in _ENDINGS else now
    span = _span(run, "run", RunEvent(), run.created_at.ToMicroseconds(), end)
    span.MergeFrom(
        Span(
            name=run.app,
            status=status,
            input=next((event.content for event in events[:1] if event.HasField("content")), None),
            output=run.output if run.HasField("output") else None,
            usage=run.usage,
            error=run.error if run.HasField("error") else None,
        )
    )
    return span


def _step_span(event: RunEvent, span: Span, asked: dict[int, tuple[str, ToolCall]]) -> Span:
    span.name, span.status = event.name, _outcome(event.type, event.error.code)
    if event.commit_status in _UNUSUAL_COMMITS and event.type == "tool.completed":
        span.status = _UNUSUAL_COMMITS[event.commit_status]
    if event.HasField("content"):
        span.output.CopyFrom(event.content)
    if event.HasField("usage"):
        span.usage.CopyFrom(event.usage)
    if span.kind == "tool" and event.step in asked:
        span.parent_id, call = asked[event.step]
        span.name = span.name or call.name
        span.input.CopyFrom(_arguments(call.arguments))
    asked.update((call.step, (span.id, call)) for call in event.tool_calls)
    return span


def _span(run: Run, kind: str, event: RunEvent, start: int, end: int) -> Span:
    """The clocks of two workers can disagree, and a duration still cannot be negative."""
    span = Span(
        id=span_id(run.id, kind, event.step, event.attempt, event.epoch),
        kind=kind,
        status="ok",
        duration_ms=max(end - start, 0) / 1000,
        step=event.step,
        attempt=event.attempt,
        error=event.error if event.HasField("error") else None,
    )
    span.started_at.FromMicroseconds(start)
    return span


def _start(event: RunEvent) -> int:
    return event.started_at.ToMicroseconds() or _end(event)


def _end(event: RunEvent) -> int:
    return event.occurred_at.ToMicroseconds()


def _outcome(operation: str, code: str) -> str:
    if operation == "tool.unknown":
        return "unknown"
    return "error" if operation.endswith(".failed") or (operation == "tool.completed" and code) else "ok"


def _arguments(written: str) -> Content:
    try:
        from_content(content := Content(json=written))
    except ValueError:
        return Content(text=written)
    return content


class RunTelemetry:
    """Exports the `run-events` topic, which holds no user content. It keeps nothing about any run.

    So a tool's parent is the run, and not the turn that asked for it; a wait lasts as long as was planned; and a
    takeover is an instant.
    """

    def __init__(self, telemetry: Telemetry | None, now: clock.Clock = clock.now) -> None:
        self._telemetry = telemetry
        self._metrics = RunMetrics(telemetry.meter) if telemetry else None
        self._now = now

    def record(self, envelopes: list[Envelope]) -> None:
        """Never waits for the collector. An envelope that is delivered again is exported, and counted, again."""
        if not (self._telemetry and self._metrics and envelopes):
            return
        self._metrics.consumed(self._now() - min(envelope["occurred_at"] for envelope in envelopes))
        for envelope in envelopes:
            if kind := _kind(envelope):
                outcome = _outcome(envelope["operation"], envelope["payload"]["code"])
                span = _exported(envelope, kind, outcome)
                self._telemetry.emit(span)
                self._metrics.finished(kind, outcome, span.end - span.start, envelope["payload"])
            elif envelope["operation"] == "run.queued":
                self._metrics.queued()


def _kind(envelope: Envelope) -> str | None:
    operation, payload = envelope["operation"], envelope["payload"]
    if operation in _STEPS or operation in _ENDINGS:
        return operation.partition(".")[0]
    if operation == "run.waiting" and payload["status"] == "retry_wait":
        return "wait"
    return "takeover" if operation == "run.claimed" and payload["code"] == "takeover" else None


def _exported(envelope: Envelope, kind: str, outcome: str) -> FinishedSpan:
    run, payload = envelope["entity_key"], envelope["payload"]
    start = payload["started_at"] or envelope["occurred_at"]
    end = payload["retry_at"] if kind == "wait" else envelope["occurred_at"]
    root = span_id(run, "run")
    own = {field: payload[field] for field in _FIELDS[kind] if payload[field] != ""}
    name, conventional = genai.describe(kind, payload)
    return FinishedSpan(
        trace_id=envelope["trace_id"],
        id=root if kind == "run" else span_id(run, kind, payload["step"], payload["attempt"], payload["epoch"]),
        parent_id="" if kind == "run" else root,
        name=name,
        start=start,
        end=max(start, end),
        attributes={
            "surerun.tenant": envelope["tenant_id"],
            "surerun.run": run,
            "surerun.kind": kind,
            "surerun.outcome": outcome,
            "surerun.schema_version": envelope["schema_version"],
            **{f"surerun.{field}": value for field, value in own.items()},
            **conventional,
            **({} if outcome == "ok" else {"error.type": payload["code"] or "_OTHER"}),
        },
        failed=outcome != "ok",
        calls_out=kind == "model",
    )
