"""One gate of a profile, against the trials that count for it."""

from collections.abc import Iterator, Sequence
from math import inf, nextafter

from surerun_harness import statistics
from surerun_harness.gate.baselines import refusal
from surerun_harness.gate.checks import Check, CheckStatus, Evidence
from surerun_harness.gate.profile import Gate
from surerun_harness.gate.wording import achieved, required
from surerun_harness.metrics import METRICS, MetricValue, Sample, measure
from surerun_harness.metrics.comparison import compare, paired
from surerun_harness.metrics.values import Weights
from surerun_harness.statistics import Interval

_ON_MISSING: dict[str, CheckStatus] = {"block": "inconclusive", "warn": "warning", "skip": "skipped"}

_Why = tuple[str, str]
"""A code, and the words."""


def check_gate(gate: Gate, samples: Sequence[Sample], evidence: Evidence, weights: Weights) -> Check:
    samples = _within(gate, samples)
    if why := _invalid(gate, samples, evidence, weights):
        return _check(gate, "inconclusive", ("invalid", why), None)
    value = _measured(gate, samples, evidence, weights)
    return _check(gate, *_judged(gate, value, samples), value)


def _judged(gate: Gate, value: MetricValue | None, samples: Sequence[Sample]) -> tuple[CheckStatus, _Why]:
    """A breach comes first, however thin the evidence. `on_missing` never excuses trials that went wrong."""
    if value is None:
        return _ON_MISSING[gate.on_missing], ("missing", "there is no baseline to compare with")
    if _breached(gate, value):
        return "fail", ("breach", "")
    if value.undecided and (METRICS[gate.metric].safety or not _clears(gate, value.interval)):
        return "inconclusive", ("undecided", f"{value.undecided:,g} ended in an error, or could not be judged")
    if gap := next(_gaps(gate, value, samples), None):
        return _ON_MISSING[gate.on_missing], gap
    return "pass", ("met", "")


def _limits(gate: Gate) -> Interval:
    if gate.margin is None:
        return Interval(-inf if gate.min is None else gate.min, inf if gate.max is None else gate.max)
    within = nextafter(gate.margin, 0)  # the margin itself is too much
    return Interval(-within, inf) if METRICS[gate.metric].better == "higher" else Interval(-inf, within)


def _breached(gate: Gate, value: MetricValue) -> bool:
    if METRICS[gate.metric].safety and value.numerator:
        return True
    limits = _limits(gate)
    return value.interval is not None and (value.interval.high < limits.low or value.interval.low > limits.high)


def _clears(gate: Gate, interval: Interval | None) -> bool:
    if interval is None:
        return False
    limits = _limits(gate)
    return limits.low <= interval.low and interval.high <= limits.high


def _gaps(gate: Gate, value: MetricValue, samples: Sequence[Sample]) -> Iterator[_Why]:
    metric = METRICS[gate.metric]
    if value.status == "not_evaluated":
        yield "missing", f"no {metric.analysis_unit} of mode {gate.mode} counts for it"
    for have, need, things in (
        (value.trials, gate.minimum_trials, "trials"),
        (value.scenarios, gate.minimum_scenarios, "scenarios"),
        (value.denominator - value.undecided, gate.minimum_attempts, "attempts"),
    ):
        if have < need:
            yield "too_few", f"it needs {need:,} {things} and has {have:,g}"
    if value.status in ("insufficient_data", "provisional"):
        yield value.status, f"there are too few trials or scenarios for this {metric.kind}"
    for name in gate.required_slices:
        tallies = [metric.tally(sample) for sample in samples if name in sample.slices]
        if not any(each.total > each.undecided for each in tallies):
            yield "slice_not_exercised", f"nothing exercised {name}"
    if metric.safety and gate.mode != "A" and gate.method == "point":
        yield "no_bound", "a live model needs a bound on the rate. Use `method: zero_event`"
    if not _clears(gate, value.interval):
        yield "straddles", f"the interval straddles the threshold{_trials_needed(gate, value)}"
    widest = gate.maximum_interval_width
    if widest and value.interval and value.interval.high - value.interval.low > widest:
        yield "too_wide", f"the interval is wider than {widest:g}"


def _trials_needed(gate: Gate, value: MetricValue) -> str:
    rate = gate.max if gate.min is None else 1 - gate.min
    if gate.method not in ("wilson", "zero_event") or not rate or rate == 1:
        return ""
    if gate.method == "wilson":
        needed = statistics.clean_trials_by_wilson(rate, gate.confidence_level)
    else:
        needed = statistics.clean_trials(rate, 1 - gate.confidence_level)
    return f". It takes at least {needed:,} clean {value.analysis_unit}s" if needed > value.denominator else ""


def _within(gate: Gate, samples: Sequence[Sample]) -> list[Sample]:
    return [s for s in samples if s.mode == gate.mode and (gate.risk is None or f"risk={gate.risk}" in s.slices)]


def _invalid(gate: Gate, samples: Sequence[Sample], evidence: Evidence, weights: Weights) -> str:
    if gate.aggregate == "weighted" and (unweighted := {each.scenario for each in samples} - weights.keys()):
        return f"scenario `{min(unweighted)}` has no weight"
    if gate.method != "non_inferiority" or evidence.baseline is None or not samples:
        return ""
    if why := refusal(evidence.baseline, gate.mode, evidence.versions, evidence.environment, evidence.today):
        return why
    if not paired(_within(gate, evidence.baseline.samples), samples):
        return "the baseline ran another mix of scenarios or repeats"
    return ""


def _measured(gate: Gate, samples: Sequence[Sample], evidence: Evidence, weights: Weights) -> MetricValue | None:
    metric, level = METRICS[gate.metric], gate.confidence_level
    if gate.method != "non_inferiority" or not samples:
        equal = dict.fromkeys((each.scenario for each in samples), 1.0)
        chosen = {"scenario_averaged": equal, "weighted": weights}.get(gate.aggregate)
        return measure(metric, gate.mode, samples, method=gate.method, confidence=level, weights=chosen)
    if evidence.baseline is None:
        return None
    return compare(metric, gate.mode, _within(gate, evidence.baseline.samples), samples, level).difference


def _check(gate: Gate, status: CheckStatus, why: _Why, value: MetricValue | None) -> Check:
    wanted, got = required(gate), achieved(value)
    scope = f"mode {gate.mode}" + (f", risk {gate.risk}" if gate.risk else "")
    message = f"{gate.title} ({scope}) is {got}, and must be {wanted}{why[1] and ': '}{why[1]}."
    return Check(gate.title, status, why[0], message, wanted, got, value)
