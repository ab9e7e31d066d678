"""One metric over some trials of one mode."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum, inf
from typing import Literal

from surerun_harness import statistics
from surerun_harness.metrics.catalog import Metric, Tally
from surerun_harness.metrics.samples import Sample, by_scenario
from surerun_harness.record import Mode
from surerun_harness.statistics import Cluster, Interval

MetricStatus = Literal["ok", "provisional", "not_evaluated", "insufficient_data", "indeterminate", "error"]
Method = Literal["point", "wilson", "zero_event", "bootstrap", "non_inferiority"]
Weights = Mapping[str, float]
"""By scenario. Each scenario's own rate then counts by its weight, however many trials it had."""

FEWEST_CLUSTERS = 5


@dataclass(frozen=True, slots=True)
class MetricValue:
    name: str
    mode: Mode
    unit: str
    analysis_unit: str
    method: Method = "point"
    status: MetricStatus = "not_evaluated"
    value: float | None = None
    """What was seen. Undecided trials stay in its denominator."""
    numerator: float = 0
    denominator: float = 0
    undecided: float = 0
    interval: Interval | None = None
    """Its ends count the undecided one way and the other. Of a count, any method but `point` bounds the rate."""
    confidence_level: float | None = None
    trials: int = 0
    scenarios: int = 0
    """Both count only those that add to the denominator."""
    slice: str = ""
    aggregate: str = "pooled"
    label: str = ""
    """`A1` for virtual time, `A2` for the harness's own cost, `B` or `C`."""
    window: tuple[str, str] | None = None
    versions: tuple[tuple[str, str], ...] = ()


def measure(
    metric: Metric,
    mode: Mode,
    samples: Sequence[Sample],
    *,
    method: Method = "point",
    confidence: float = 0.95,
    weights: Weights | None = None,
) -> MetricValue:
    """Samples of other modes are left out. `weights` go with `point` and `bootstrap`, and must cover the scenarios."""
    groups = tallies(metric, mode, samples)
    counted = [each for group in groups.values() for each in group if each.total]
    total = summed(counted)
    if metric.kind == "percentile":
        status, value, interval = _percentile(metric, list(groups.values()), method, confidence)
    elif total.total:
        sums = {scenario: summed(group) for scenario, group in groups.items()}
        status, value, interval = _quotient(metric, sums, method, confidence, weights)
    else:
        status, value, interval = "not_evaluated", None, None
    if status == "ok" and total.undecided:
        crashed = any(each.status == "error" and each.mode == mode for each in samples)
        status = "error" if crashed else "indeterminate"
    return MetricValue(
        metric.name,
        mode,
        metric.unit,
        metric.analysis_unit,
        method,
        status,
        value,
        numerator=0 if metric.kind == "percentile" else total.hits,
        denominator=total.total,
        undecided=total.undecided,
        interval=interval,
        confidence_level=None if method == "point" else confidence,
        trials=len(counted),
        scenarios=sum(any(each.total for each in group) for group in groups.values()),
        label="A1" if mode == "A" else mode,
    )


def tallies(metric: Metric, mode: Mode, samples: Iterable[Sample]) -> dict[str, list[Tally]]:
    groups = by_scenario(sample for sample in samples if sample.mode == mode)
    return {scenario: [metric.tally(sample) for sample in group] for scenario, group in groups.items()}


def summed(parts: Iterable[Tally]) -> Tally:
    """Whole sums stay integers, and are written so."""
    sums = [fsum(column) for column in zip(Tally(0, 0), *parts, strict=True)]
    return Tally(*(int(each) if each.is_integer() else each for each in sums))


_Measured = tuple[MetricStatus, float | None, Interval | None]


def _quotient(
    metric: Metric, sums: Mapping[str, Tally], method: Method, confidence: float, weights: Weights | None
) -> _Measured:
    hits, total, undecided = summed(sums.values())
    if metric.safety and method == "point":
        return "ok", hits, Interval(hits, hits + undecided)
    least, most = _clusters(sums, weights, 0), _clusters(sums, weights, 1)
    if not any(each.denominator for each in least):
        return "not_evaluated", None, None
    ends = [statistics.estimate(least), statistics.estimate(most)]
    value = hits if metric.safety else ends[0]
    if undecided and not metric.proportion:  # what was cut off has no upper bound
        return "ok", value, Interval(0.0 if method == "bootstrap" else value, inf)
    if method == "zero_event" and not hits + undecided:
        return "ok", value, Interval(0.0, statistics.zero_event_bound(total, 1 - confidence))
    if method != "point" and metric.proportion:  # also under a bootstrap, which has no width when all trials agree
        ends += [bound for end in ends for bound in statistics.wilson(end * total, total, confidence)]
    if method == "bootstrap":
        least, most = ([each for each in side if any(each)] for side in (least, most))
        if len(least) < FEWEST_CLUSTERS:
            return "insufficient_data", value, None
        ends += [*statistics.bootstrap(least, confidence), *statistics.bootstrap(most, confidence)]
    return "ok", value, Interval(min(ends), max(ends))


def _clusters(sums: Mapping[str, Tally], weights: Weights | None, share_of_undecided: int) -> list[Cluster]:
    pooled = {name: Cluster(t.hits + share_of_undecided * t.undecided, t.total) for name, t in sums.items()}
    if weights is None:
        return list(pooled.values())
    return [Cluster(weights[name] * (hits / total), weights[name]) for name, (hits, total) in pooled.items() if total]


def _percentile(metric: Metric, groups: Sequence[Sequence[Tally]], method: Method, confidence: float) -> _Measured:
    """A censored trial would have taken at least as long as it did, and perhaps for ever."""
    least = [[each.hits for each in group] for group in groups]
    most = [[inf if each.undecided else each.hits for each in group] for group in groups]
    low, high = (statistics.percentile([v for group in side for v in group], metric.percent) for side in (least, most))
    if low is None or high is None:
        return ("insufficient_data" if groups else "not_evaluated"), None, None
    ends = [low, high]
    if method == "bootstrap":
        if len(groups) < FEWEST_CLUSTERS:
            return "insufficient_data", low, None
        ends += [
            end for side in (least, most) for end in statistics.bootstrap_percentile(side, metric.percent, confidence)
        ]
    settled = sum(map(len, groups)) >= statistics.settled_from(metric.percent)
    return ("ok" if settled else "provisional"), low, Interval(min(ends), max(ends))
