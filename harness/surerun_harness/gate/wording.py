"""Thresholds and figures in words."""

from surerun_harness.gate.profile import Gate
from surerun_harness.metrics import MetricValue


def required(gate: Gate) -> str:
    if gate.margin is not None:
        return f"less than {gate.margin:g} worse than the baseline"
    limits = [f"at {word} {limit:g}" for word, limit in (("least", gate.min), ("most", gate.max)) if limit is not None]
    return " and ".join(limits) + ("" if gate.method == "point" else f" by {gate.method}")


def achieved(value: MetricValue | None) -> str:
    if value is None or value.value is None:
        return "not measured"
    if value.method == "non_inferiority":
        figure, basis = f"{value.value:+.4g}", f"{value.trials:,} pairs"
    elif value.unit == "ratio":
        figure, basis = f"{value.value:.4g}", f"{value.numerator:,g} of {value.denominator:,g}"
    else:
        figure, basis = f"{value.value:,g}", f"{value.analysis_unit}s: {value.denominator:,g}"
    if value.interval and value.confidence_level:
        basis += f"; {value.confidence_level * 100:g}% interval {value.interval.low:.4g} to {value.interval.high:.4g}"
    return f"{figure} ({basis})"
