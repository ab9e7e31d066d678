"""OpenTelemetry, for a process whose environment names a collector. Any other process loads none of it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter

logger = logging.getLogger(__name__)

Attributes = Mapping[str, str | int | float | bool]


@dataclass(frozen=True, slots=True)
class FinishedSpan:
    """Work that a log has recorded, under the ids derived for it. Ids are hex, and times microseconds since 1970."""

    trace_id: str
    id: str
    parent_id: str
    name: str
    start: int
    end: int
    attributes: Attributes
    failed: bool = False
    calls_out: bool = False


class Telemetry(Protocol):
    meter: "Meter"

    def emit(self, span: FinishedSpan) -> None:
        """Never waits. The span is dropped when the collector has fallen too far behind."""

    async def close(self) -> None:
        """Sends what it can within two seconds."""


def configure(service: str) -> Telemetry | None:
    """Wrong settings are logged and leave telemetry off: they are often set for a whole cluster, and stop no work."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        traces, metrics = _wanted("TRACES"), _wanted("METRICS")
        if not (traces or metrics):
            return None
        from surerun_kernel.otlp import OtlpTelemetry

        return OtlpTelemetry(service, traces=traces, metrics=metrics)
    except (ValueError, RuntimeError) as error:
        logger.error("telemetry is off: %s", error)
        return None


def _wanted(signal: str) -> bool:
    """A signal without an endpoint is not exported, where the SDK would send it to localhost."""

    def setting(name: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    if not setting("ENDPOINT") or os.environ.get(f"OTEL_{signal}_EXPORTER") == "none":
        return False
    if setting("PROTOCOL") not in ("", "http/protobuf") or not setting("ENDPOINT").startswith(("http://", "https://")):
        raise ValueError(
            "Surerun exports OTLP over HTTP. Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf, and the endpoint to "
            "the collector's HTTP address, such as http://collector:4318."
        )
    return True
