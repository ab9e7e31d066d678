import os
import socket
import subprocess
import sys
from collections import defaultdict

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.metrics import NoOpMeter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from surerun.jsonform import from_json, to_json
from surerun.v1.runs_pb2 import Run, RunEvent
from surerun_control.traces import RunTelemetry, spans
from surerun_kernel.events.avro import codec
from surerun_kernel.identity import trace_id
from surerun_kernel.telemetry import configure

BEGINNING = 1_800_000_000_000_000
USAGE = {"input_tokens": 10, "output_tokens": 4, "cost_usd": "0.25", "pending_usd": "0"}
CALLS = [{"step": 2, "name": "look", "arguments": '{"q": 1}'}, {"step": 3, "name": "nope", "arguments": "{oops"}]
LIMITED = {"code": "rate_limited", "message": "Private."}

# Each event's type, the milliseconds at which its work began and ended, and its other fields.
STORY = [
    ("run.queued", 0, 1, {"status": "queued", "content": "Private?"}),
    ("run.claimed", None, 2, {"epoch": 1, "reason": "started"}),
    ("model.failed", 2, 10, {"epoch": 1, "step": 1, "attempt": 1, "name": "fast", "error": LIMITED}),
    ("run.waiting", None, 11, {"epoch": 1, "step": 1, "attempt": 1, "status": "retry_wait", "error": LIMITED}),
    ("run.claimed", None, 50, {"epoch": 2, "reason": "resumed"}),
    ("model.completed", 50, 70, {"step": 1, "attempt": 2, "name": "fast", "tool_calls": CALLS, "usage": USAGE}),
    ("tool.completed", None, 71, {"step": 3, "attempt": 1, "error": {"code": "unknown_tool"}}),
    ("tool.failed", 70, 80, {"step": 2, "attempt": 1, "name": "look", "error": {"code": "timeout"}}),
    ("run.remembered", None, 500, {}),
    ("run.claimed", None, 3080, {"epoch": 3, "reason": "takeover"}),
    ("tool.completed", 3080, 3090, {"step": 2, "attempt": 2, "name": "look", "content": "Private!"}),
    ("model.completed", 3090, 3100, {"step": 4, "attempt": 1, "name": "fast", "content": "Private.", "usage": USAGE}),
    ("run.succeeded", 0, 3101, {"status": "succeeded", "reason": "completed", "content": "Private."}),
]


def at(milliseconds):
    return BEGINNING + milliseconds * 1000


def events(story):
    for operation, began, ended, fields in story:
        event = from_json({"type": operation, "status": "running", **fields}, RunEvent)
        event.occurred_at.FromMicroseconds(at(ended))
        if began is not None:
            event.started_at.FromMicroseconds(at(began))
        yield event


def trace(story, now=9000):
    told = list(events(story))
    run = Run(id="run_1", app="support", status=told[-1].status, updated_at=told[-1].occurred_at)
    run.created_at.FromMicroseconds(BEGINNING)
    if told[-1].type == "run.succeeded":
        run.output.CopyFrom(told[-1].content)
    return [to_json(span) for span in spans(run, told, at(now))]


def envelopes(run="run_1"):
    """The story as the topic carries it, passed through the real schema."""
    for revision, event in enumerate(events(STORY), 1):
        payload = {
            "app": "support",
            "release": "rel_1",
            "status": to_json(event)["status"],
            "epoch": event.epoch,
            "next_step": 5,
            "total_input_tokens": 20,
            "total_output_tokens": 8,
            "total_cost_usd": "0.5",
            "total_pending_usd": "0",
            "step": event.step,
            "attempt": event.attempt,
            "name": event.name,
            "commit_status": "",
            "code": event.error.code or event.reason,
            "started_at": event.started_at.ToMicroseconds(),
            "retry_at": at(50) if event.type == "run.waiting" else 0,
            **to_json(event.usage),
        }
        envelope = {
            "event_id": "e",
            "tenant_id": "acme",
            "source_id": "runtime",
            "source_epoch": 1,
            "entity_key": run,
            "revision": revision,
            "operation": event.type,
            "schema_version": 1,
            "source_cursor": "",
            "occurred_at": event.occurred_at.ToMicroseconds(),
            "trace_id": trace_id("acme", run),
            "body_hash": b"",
            "previous_hash": b"",
            "payload": payload,
        }
        yield codec("run-events").decode(codec("run-events").encode(envelope))


def test_a_run_is_a_tree_of_attempts_waits_and_takeovers():
    tree = trace(STORY)
    position = {span["id"]: index for index, span in enumerate(tree)}
    assert [(s["kind"], s["name"], s["status"], s["duration_ms"], position.get(s["parent_id"])) for s in tree] == [
        ("run", "support", "succeeded", 3101, None),
        ("model", "fast", "error", 8, 0),
        ("wait", "retry_wait", "ok", 39, 0),
        ("model", "fast", "ok", 20, 0),
        ("tool", "nope", "error", 0, 3),
        ("tool", "look", "error", 10, 3),
        ("takeover", "epoch 3", "ok", 3000, 0),
        ("tool", "look", "ok", 10, 3),
        ("model", "fast", "ok", 10, 0),
    ]


def test_spans_hold_what_went_in_and_came_out():
    run, failed, _, turn, invalid, _, _, tool, _ = trace(STORY)
    assert (run["input"], run["output"]) == ("Private?", "Private.")
    assert (failed["error"], turn["error"], turn["usage"]) == (LIMITED, None, USAGE)
    assert (tool["input"], tool["output"], invalid["input"]) == ({"q": 1}, "Private!", "{oops")


def test_a_run_that_has_not_ended_lasts_until_now_and_keeps_its_ids():
    run, _, wait = early = trace(STORY[:4], now=30)
    assert (run["status"], run["duration_ms"], wait["duration_ms"]) == ("retry_wait", 30, 19)
    assert [span["id"] for span in early] == [span["id"] for span in trace(STORY)[:3]]


def test_a_write_of_unknown_outcome_is_neither_ok_nor_an_error():
    unknown = ("tool.unknown", 70, 80, {"step": 2, "attempt": 1, "error": {"code": "timeout"}})
    waiting = ("run.waiting", None, 81, {"step": 2, "attempt": 1, "status": "needs_attention"})
    *_, tool, wait = trace([*STORY[:6], unknown, waiting])
    assert (tool["status"], wait["name"]) == ("unknown", "needs_attention")


def test_an_attempt_that_waits_twice_shows_both_waits():
    again = ("run.waiting", None, 51, {**STORY[3][3], "epoch": 2})
    assert [span["kind"] for span in trace([*STORY[:5], again])] == ["run", "model", "wait", "wait"]


def test_a_clock_that_is_behind_gives_no_negative_duration():
    assert [span["duration_ms"] for span in trace(STORY[:1], now=-5)] == [0]


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


class Collector:
    def __init__(self):
        self.bodies = defaultdict(list)

    async def receive(self, request):
        self.bodies[request.match_info["signal"]].append(await request.read())
        return web.Response(content_type="application/x-protobuf")

    def spans(self):
        requests = map(ExportTraceServiceRequest.FromString, self.bodies["traces"])
        return [s for r in requests for each in r.resource_spans for scope in each.scope_spans for s in scope.spans]

    def metrics(self):
        [resource] = ExportMetricsServiceRequest.FromString(self.bodies["metrics"][-1]).resource_metrics
        assert attributes(resource.resource)["service.name"] == "surerun-control"
        return {m.name: getattr(m, m.WhichOneof("data")).data_points for m in resource.scope_metrics[0].metrics}


def attributes(thing):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in thing.attributes}


@pytest.fixture
async def collector(monkeypatch):
    collector, application = Collector(), web.Application()
    application.router.add_post("/v1/{signal}", collector.receive)
    async with TestServer(application, host="127.0.0.1") as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(server.make_url("")))
        yield collector


async def export(*batches):
    telemetry = configure("control")
    recorder = RunTelemetry(telemetry, now=lambda: at(4001))
    for batch in batches:
        recorder.record(list(batch))
    await telemetry.close()


async def test_a_collector_gets_the_spans_that_the_api_shows(collector):
    await export(*([envelope] for envelope in envelopes()))
    exported = {span.span_id.hex(): span for span in collector.spans()}
    shown = trace(STORY)
    assert exported.keys() == {span["id"] for span in shown}
    run, failed, wait, turn, _, _, _, tool, _ = (exported[span["id"]] for span in shown)
    assert {span.trace_id.hex() for span in exported.values()} == {trace_id("acme", "run_1")}
    assert {span.parent_span_id for span in exported.values() if span is not run} == {run.span_id}
    assert (run.name, turn.name, tool.name) == ("invoke_agent support", "chat fast", "execute_tool look")
    assert (run.parent_span_id, run.start_time_unix_nano, run.end_time_unix_nano) == (
        b"",
        at(0) * 1000,
        at(3101) * 1000,
    )
    assert wait.end_time_unix_nano - wait.start_time_unix_nano == 39_000_000
    assert (failed.status.code, attributes(failed)["error.type"]) == (failed.status.STATUS_CODE_ERROR, "rate_limited")
    assert attributes(turn).items() >= {"gen_ai.usage.input_tokens": 10, "surerun.cost_usd": "0.25"}.items()


async def test_a_collector_gets_metrics_without_ids(collector):
    await export(envelopes(), envelopes("run_2"))
    metrics = collector.metrics()
    [ended], [cost], [lag] = metrics["surerun.runs.ended"], metrics["surerun.cost"], metrics["surerun.consumer.lag"]
    assert (ended.as_int, attributes(ended)) == (2, {"surerun.status": "succeeded"})
    assert (cost.as_double, lag.max) == (1.0, 4.0)
    assert [point.as_int for point in metrics["surerun.tokens"]] == [40, 16]
    assert sum(point.count for point in metrics["surerun.step.duration"]) == 12
    assert metrics["process.memory.usage"][0].as_int > 0
    assert not any(name in collector.bodies["metrics"][-1] for name in (b"run_1", b"acme", b"support", b"rel_1"))


async def test_sampling_keeps_or_drops_whole_runs(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    await export(*(envelopes(f"run_{number}") for number in range(20)))
    kept = {span.trace_id for span in collector.spans()}
    assert 0 < len(kept) < 20
    assert len(collector.spans()) == len(kept) * len(trace(STORY))


async def test_only_a_signal_with_an_endpoint_is_exported(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{os.environ['OTEL_EXPORTER_OTLP_ENDPOINT']}/v1/traces")
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    telemetry = configure("control")
    assert isinstance(telemetry.meter, NoOpMeter)
    RunTelemetry(telemetry).record(list(envelopes()))
    await telemetry.close()
    assert list(collector.bodies) == ["traces"]


@pytest.mark.parametrize(("name", "value"), [("EXPORTER_OTLP_PROTOCOL", "grpc"), ("BSP_MAX_QUEUE_SIZE", "-1")])
async def test_wrong_settings_are_logged_and_stop_nothing(collector, monkeypatch, caplog, name, value):
    monkeypatch.setenv(f"OTEL_{name}", value)
    assert configure("control") is None
    assert "telemetry is off" in caplog.text


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60, check=True)


def test_without_a_collector_nothing_of_opentelemetry_is_loaded():
    code = """
import sys
from surerun_control.traces import RunTelemetry
from surerun_kernel.telemetry import configure
RunTelemetry(configure("control")).record([{}])
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""
    assert run_python(code).stdout == "[]\n"


def test_a_collector_that_never_answers_holds_up_neither_work_nor_exit():
    code = """
import asyncio
from surerun_kernel.telemetry import FinishedSpan, configure
telemetry = configure("control")
for _ in range(20_000):
    telemetry.emit(FinishedSpan("1" * 32, "1" * 16, "", "work", 1, 2, {}))
asyncio.run(telemetry.close())
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        finished = run_python(code, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_TIMEOUT="600")
    assert len(finished.stderr.splitlines()) < 10


def test_limits_approvals_of_the_result_and_compensations_have_spans_of_their_own_kind():
    story = [
        ("run.queued", 0, 1, {}),
        ("tool.completed", 1, 2, {"step": 2, "attempt": 1, "name": "pay", "commit_status": "committed"}),
        ("run.limited", None, 3, {"step": 3, "reason": "stall"}),
        ("result.held", None, 4, {"step": 4}),
        ("approval.decided", None, 5, {"step": 4, "reason": "denied"}),
        ("tool.completed", 5, 6, {"step": 4, "attempt": 1, "error": {"code": "approval_denied"}}),
        ("compensation.started", None, 7, {"step": 5, "name": "refund", "content": {"undoes": 2}}),
        ("tool.completed", 7, 8, {"step": 5, "attempt": 1, "name": "refund", "commit_status": "committed"}),
    ]
    _, write, *others = trace(story)
    assert [(span["kind"], span["name"]) for span in others] == [
        ("limit", "stall"),
        ("decision", "denied"),
        ("approval", "result"),
        ("compensation", "refund"),
    ]
    assert others[-1]["parent_id"] == write["id"]
