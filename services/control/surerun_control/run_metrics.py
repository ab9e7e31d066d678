"""Metrics of runs. Every label has a few fixed values: tenants, apps and ids are on spans, never here."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from surerun_kernel.clock import SECOND

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class RunMetrics:
    """Times are given in microseconds."""

    def __init__(self, meter: "Meter") -> None:
        self._queued = meter.create_counter("surerun.runs.queued", "{run}", "Runs that the runtime has recorded")
        self._ended = meter.create_counter("surerun.runs.ended", "{run}", "Runs that have ended")
        self._takeovers = meter.create_counter("surerun.takeovers", "{takeover}", "Runs taken from a lost worker")
        self._tokens = meter.create_counter("surerun.tokens", "{token}", "Tokens of the model calls of runs")
        self._cost = meter.create_counter("surerun.cost", "{USD}", "Cost of the model calls of runs")
        self._runs, self._steps, self._lag = (
            meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=_BUCKETS)
            for name, description in (
                ("surerun.run.duration", "From admission to the end"),
                ("surerun.step.duration", "Of one attempt at a model turn or a tool call"),
                ("surerun.consumer.lag", "Age of the oldest event in each batch, when it is consumed"),
            )
        )

    def consumed(self, age: int) -> None:
        self._lag.record(max(age, 0) / SECOND, {"surerun.topic": "run-events"})

    def queued(self) -> None:
        self._queued.add(1)

    def finished(self, kind: str, outcome: str, duration: int, payload: Mapping[str, Any]) -> None:
        if kind == "run":
            labels = {"surerun.status": payload["status"]}
            self._ended.add(1, labels)
            self._runs.record(duration / SECOND, labels)
        elif kind == "takeover":
            self._takeovers.add(1)
        elif kind in ("model", "tool"):
            self._steps.record(duration / SECOND, {"surerun.kind": kind, "surerun.outcome": outcome})
        if kind == "model":
            self._tokens.add(payload["input_tokens"], {"surerun.token_type": "input"})
            self._tokens.add(payload["output_tokens"], {"surerun.token_type": "output"})
            self._cost.add(float(payload["cost_usd"] or 0))
