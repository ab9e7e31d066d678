"""Telemetry through OpenTelemetry's SDK, which exports OTLP over HTTP from its own threads and bounded queue."""

import asyncio
import logging
import threading
import uuid
from importlib.metadata import version

import psutil
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.metrics import Meter, NoOpMeter, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from surerun_kernel.telemetry import FinishedSpan

_CLOSE_SECONDS = 2.0
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_FAILED, _UNSET = Status(StatusCode.ERROR), Status()


class OtlpTelemetry:
    def __init__(self, service: str, *, traces: bool, metrics: bool) -> None:
        logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)  # one line per retry in an outage
        self._scope = InstrumentationScope("surerun", version("surerun"))
        identity = {
            "service.name": f"surerun-{service}",
            "service.namespace": "surerun",
            "service.version": version("surerun"),
            "service.instance.id": str(uuid.uuid4()),
        }
        self._resource = Resource.create(identity).merge(OTELResourceDetector().detect())
        self._sampler = TracerProvider(resource=self._resource, shutdown_on_exit=False).sampler
        self._spans = BatchSpanProcessor(OTLPSpanExporter()) if traces else None
        self._shutdowns = [self._spans.shutdown] if self._spans else []
        self.meter: Meter = NoOpMeter("surerun")
        if metrics:
            reader = PeriodicExportingMetricReader(OTLPMetricExporter())
            provider = MeterProvider([reader], self._resource, shutdown_on_exit=False)
            self._shutdowns.append(provider.shutdown)
            self.meter = provider.get_meter(self._scope.name, self._scope.version)
            _observe_process(self.meter)

    def emit(self, span: FinishedSpan) -> None:
        """Each span is sampled as if it were the root, so a ratio keeps or drops whole traces."""
        trace = int(span.trace_id, 16)
        if (
            not self._spans
            or self._sampler.should_sample(None, trace, span.name).decision is not Decision.RECORD_AND_SAMPLE
        ):
            return
        readable = ReadableSpan(
            span.name,
            SpanContext(trace, int(span.id, 16), False, _SAMPLED),
            SpanContext(trace, int(span.parent_id, 16), False, _SAMPLED) if span.parent_id else None,
            self._resource,
            span.attributes,
            kind=SpanKind.CLIENT if span.calls_out else SpanKind.INTERNAL,
            status=_FAILED if span.failed else _UNSET,
            start_time=span.start * 1000,
            end_time=span.end * 1000,
            instrumentation_scope=self._scope,
        )
        self._spans.on_end(readable)

    async def close(self) -> None:
        """The SDK would retry a dead collector for half a minute, so it does that in threads that can be abandoned."""
        threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in self._shutdowns]
        for thread in threads:
            thread.start()
        await asyncio.gather(*(asyncio.to_thread(thread.join, _CLOSE_SECONDS) for thread in threads))


def _observe_process(meter: Meter) -> None:
    process = psutil.Process()

    def cpu_time(_: object) -> list[Observation]:
        times = process.cpu_times()
        return [Observation(times.user, {"cpu.mode": "user"}), Observation(times.system, {"cpu.mode": "system"})]

    meter.create_observable_counter("process.cpu.time", [cpu_time], "s")
    for name, unit, read in (
        ("process.memory.usage", "By", lambda: process.memory_info().rss),
        ("process.thread.count", "{thread}", process.num_threads),
        ("process.unix.file_descriptor.count", "{file_descriptor}", process.num_fds),
    ):
        meter.create_observable_up_down_counter(name, [lambda _, read=read: [Observation(read())]], unit)
