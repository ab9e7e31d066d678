"""One rate seen in several ways, since a pooled figure can hide a slice that got worse."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from surerun_harness import statistics
from surerun_harness.metrics.catalog import METRICS, Metric
from surerun_harness.metrics.samples import Sample, by_scenario
from surerun_harness.metrics.values import FEWEST_CLUSTERS, Method, MetricValue, Weights, measure, summed
from surerun_harness.record import Mode
from surerun_harness.statistics import Interval

_PASSES = METRICS["scenario_pass_rate"]
_LARGEST_K = 8


@dataclass(frozen=True, slots=True)
class Slice:
    name: str
    mode: Mode
    share: float
    """Of the mode's trials."""
    metrics: tuple[MetricValue, ...]


@dataclass(frozen=True, slots=True)
class Drift:
    """The pass rate of each scenario's earlier repeats, beside that of its later ones."""

    mode: Mode
    early: float
    late: float
    interval: Interval
    drifted: bool


def reported(metric: Metric, mode: Mode, samples: Sequence[Sample]) -> MetricValue:
    """With the interval that suits it. Scripted trials are no sample of anything, and get none."""
    method: Method = "point"
    if mode != "A" and metric.proportion:
        counted = [each.scenario for each in samples if metric.tally(each).total]
        repeated = len(counted) > len(set(counted)) >= FEWEST_CLUSTERS
        method = "zero_event" if metric.safety else "bootstrap" if repeated else "wilson"
    return measure(metric, mode, samples, method=method)


def aggregates(metric: Metric, mode: Mode, samples: Sequence[Sample], weights: Weights) -> Iterator[MetricValue]:
    equal = dict.fromkeys((each.scenario for each in samples), 1.0)
    method: Method = "bootstrap" if mode != "A" and len(equal) >= FEWEST_CLUSTERS else "point"
    for name, given in (("scenario_averaged", equal), ("weighted", weights)):
        if given.keys() >= equal.keys():
            yield replace(measure(metric, mode, samples, method=method, weights=given), aggregate=name)


def pass_hat_ks(mode: Mode, samples: Sequence[Sample]) -> Iterator[MetricValue]:
    """From pass^1 up to the most trials that a scenario had. An undecided trial did not pass."""
    sums = [summed(map(_PASSES.tally, group)) for group in by_scenario(samples).values()]
    tasks = [(int(each.hits), int(each.total)) for each in sums]
    base = measure(_PASSES, mode, samples)
    for k in range(1, min(max(n for _, n in tasks), _LARGEST_K) + 1):
        value = statistics.pass_hat_k(tasks, k)
        yield replace(
            base,
            name=f"pass^{k}",
            analysis_unit="scenario",
            aggregate="scenario_averaged",
            status="insufficient_data" if value is None else base.status,
            value=value,
            numerator=(value or 0) * len(tasks),
            denominator=len(tasks),
            interval=None,
        )


def slice_of(name: str, mode: Mode, metrics: Collection[Metric], samples: Sequence[Sample]) -> Slice:
    inside = [each for each in samples if name in each.slices]
    values = tuple(replace(reported(metric, mode, inside), slice=name) for metric in metrics)
    return Slice(name, mode, len(inside) / len(samples), values)


def drift(mode: Mode, samples: Sequence[Sample]) -> Drift | None:
    """None without repeats. Both halves have the same mix of scenarios."""
    early: list[Sample] = []
    late: list[Sample] = []
    for group in by_scenario(samples).values():
        group.sort(key=lambda each: each.trial)
        half = len(group) // 2
        early += group[:half]
        late += group[len(group) - half :]
    if not early:
        return None
    a, b = (summed(map(_PASSES.tally, side))[:2] for side in (early, late))
    interval = statistics.difference(a, b)
    return Drift(mode, a[0] / a[1], b[0] / b[1], interval, not interval.low <= 0 <= interval.high)
