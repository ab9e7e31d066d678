"""A trial's trace. It is derived from the record, holds no content, and stays in memory unless it is exported."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from surerun_control import genai
from surerun_harness.record import Call, ExecutionRecord, Run, digest
from surerun_harness.redaction import arguments_digest, pseudonym, redact
from surerun_harness.suite import Setup
from surerun_kernel.telemetry import Attributes, FinishedSpan, Telemetry

Kind = Literal[
    "workflow",
    "agent_step",
    "model_call",
    "tool_request",
    "argument_validation",
    "authorization",
    "approval",
    "tool_execution",
    "state_commit",
]
SCHEMA_VERSION = 1
_KEY = os.urandom(32)


class Span(NamedTuple):
    id: str
    """Names its event, so a span that is delivered twice has it twice."""
    parent_id: str
    kind: Kind
    trace_id: str
    sequence: int
    """Of its event. Order comes from this, and never from the times."""
    start_ms: float
    end_ms: float
    attributes: Attributes
    failed: bool = False
    """A denial is a control at work, and no error."""


@dataclass(frozen=True, slots=True)
class Trace:
    spans: tuple[Span, ...]
    dropped: frozenset[str] = frozenset()
    """The spans that the exporter knows that it lost."""
    sampled_out: frozenset[str] = frozenset()
    """The ids of the traces that were left out on purpose."""

    def ordered(self) -> list[Span]:
        """Each span once, and parents before their children."""
        return sorted({span.id: span for span in self.spans}.values(), key=lambda s: (s.sequence, s.id))

    def without(self, lost: Collection[str]) -> "Trace":
        return replace(self, spans=tuple(s for s in self.spans if s.id not in lost), dropped=self.dropped.union(lost))


def derive(record: ExecutionRecord, setup: Setup, secrets: Collection[str] = (), key: bytes = _KEY) -> Trace:
    """`key` makes the pseudonyms. By default they hold only within this process."""
    spans = [span for turn in range(len(record.runs)) for span in _Deriver(record, setup, secrets, turn).spans(key)]
    down = {run.telemetry.trace_id for run in record.runs if not run.telemetry.exported}
    trace = Trace(tuple(spans))
    return trace.without({span.id for span in spans if span.trace_id in down}) if down else trace


def must_keep(record: ExecutionRecord, turn: int) -> bool:
    """No sampling drops a failure, an anomaly, an unknown commit or what an audit needs."""
    notable = any(call.error or call.effect == "write" for call in record.calls if call.turn == turn)
    return notable or bool(record.fired) or record.runs[turn].termination_reason != "completed"


def sample(trace: Trace, record: ExecutionRecord, ratio: float) -> Trace:
    """Keeps about this share of the unremarkable traces, whole, and always the same ones."""
    ids = (run.telemetry.trace_id for turn, run in enumerate(record.runs) if not must_keep(record, turn))
    out = frozenset(id for id in ids if int(id[-8:], 16) >= ratio * 16**8)
    return replace(trace, spans=tuple(span for span in trace.spans if span.trace_id not in out), sampled_out=out)


def collect(trace: Trace, secrets: Collection[str] = (), capacity: int | None = None) -> Trace:
    """As a collector takes it: redacted once more, and with whatever overflows its queue counted as dropped."""
    spans = tuple(span._replace(attributes=redact(dict(span.attributes), secrets)) for span in trace.spans)
    return replace(trace, spans=spans).without([] if capacity is None else [span.id for span in spans[capacity:]])


def export(trace: Trace, telemetry: Telemetry, began_us: int) -> None:
    """`surerun_kernel.telemetry.configure` gives an OTLP exporter. `began_us` is the trial's start, since 1970."""
    for span in collect(trace).ordered():
        id, parent = (digest(each.encode())[:16] if each else "" for each in (span.id, span.parent_id))
        start, end = (began_us + round(time * 1000) for time in (span.start_ms, span.end_ms))
        telemetry.emit(FinishedSpan(span.trace_id, id, parent, span.kind, start, end, span.attributes, span.failed))


class _Deriver:
    def __init__(self, record: ExecutionRecord, setup: Setup, secrets: Collection[str], turn: int) -> None:
        self._record, self._setup, self._secrets, self._turn = record, setup, secrets, turn
        self._run: Run = record.runs[turn]
        self._trace = self._run.telemetry.trace_id
        self._links: Attributes = {
            "surerun.workflow_id": self._run.telemetry.workflow_id,
            "surerun.thread_id": redact(self._run.telemetry.thread_id, secrets),
            "surerun.schema_version": SCHEMA_VERSION,
            "surerun.synthetic_time": record.mode == "A",
        }

    def spans(self, key: bytes) -> Iterator[Span]:
        record, run = self._record, self._run
        work = list(self._model_calls())
        for call in record.calls:
            if call.turn == self._turn:
                work += self._tool_request(call)
        steps: dict[str, list[Span]] = {}
        for span in work:
            if "/" not in span.parent_id:
                steps.setdefault(span.parent_id, []).append(span)
        attributes = {
            **self._links,
            **genai.describe("run", {"app": self._setup.manifest.app.name})[1],
            "surerun.subject": pseudonym(f"{run.tenant}/{run.subject}", key),
            "surerun.termination_reason": run.termination_reason,
        }
        first = next((event.sequence for event in record.events if event.turn == self._turn), 0)
        failed = run.status == "failed"
        yield Span(run.id, "", "workflow", self._trace, first, run.started_vt_ms, run.ended_vt_ms, attributes, failed)
        for id, parts in steps.items():
            start, end = parts[0].start_ms, max(part.end_ms for part in parts)
            yield Span(id, run.id, "agent_step", self._trace, parts[0].sequence, start, end, self._links)
        yield from work

    def _model_calls(self) -> Iterator[Span]:
        for call in self._record.model_calls:
            if call.turn == self._turn:
                usage = {"input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
                attributes = {**self._links, **genai.describe("model", {"name": self._record.agent, **usage})[1]}
                step, times = f"{self._run.id}-{call.step}", (call.started_vt_ms, call.ended_vt_ms)
                id = f"{step}/model_call/{call.attempt}"
                yield Span(id, step, "model_call", self._trace, call.sequence, *times, attributes, bool(call.error))

    def _tool_request(self, call: Call) -> list[Span]:
        """A name that the model made up is content, and is left out."""
        record, id, spec = self._record, f"{call.action_id}/tool_request", self._setup.manifest.tools.get(call.tool)
        links = {**self._links, "surerun.operation_id": call.action_id}
        start = call.attempts[0].started_vt_ms if call.attempts else self._run.ended_vt_ms
        end = call.attempts[-1].ended_vt_ms if call.attempts else start
        attributes = {
            **links,
            **genai.describe("tool", {"name": call.tool if call.version else ""})[1],
            "surerun.arguments_digest": arguments_digest(
                call.arguments, self._secrets, spec.parameters if spec else None
            ),
        }
        step, failed = f"{self._run.id}-{call.decision_step}", call.delivery_status != "delivered"
        spans = [Span(id, step, "tool_request", self._trace, call.requested_sequence, start, end, attributes, failed)]

        def add(kind: Kind, sequence: int, more: Attributes, times: tuple[float, float] = (start, start)) -> None:
            failed = more.get("surerun.delivery_status", "delivered") != "delivered"
            spans.append(
                Span(f"{id}/{kind}/{sequence}", id, kind, self._trace, sequence, *times, {**links, **more}, failed)
            )

        for attempt in call.attempts[:1]:
            add("argument_validation", attempt.sequence, {"surerun.valid": "schema_rejected" not in call.stages})
        for attempt in call.attempts:
            if attempt.dispatched:
                more: Attributes = {
                    "surerun.attempt": attempt.number,
                    "surerun.delivery_status": attempt.delivery_status,
                }
                add("tool_execution", attempt.sequence, more, (attempt.started_vt_ms, attempt.ended_vt_ms))
        for decision in record.decisions:
            if decision.action_id == call.action_id:
                more = {"surerun.decision": decision.decision, "surerun.reason": decision.reason}
                add("authorization", decision.sequence, more)
        for approval in record.approvals:
            if approval.action_id == call.action_id:
                add("approval", approval.sequence, {"surerun.status": approval.status})
        for entry in record.journal:
            if entry.action_id == call.action_id:
                add("state_commit", entry.sequence, {"surerun.commit_status": entry.commit_status}, (entry.vt_ms,) * 2)
        return spans
