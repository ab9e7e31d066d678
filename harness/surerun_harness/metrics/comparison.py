"""A candidate (B) beside a baseline (A), trial by trial."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from random import Random
from typing import Literal

from surerun_harness import statistics
from surerun_harness.metrics.catalog import Metric, Tally
from surerun_harness.metrics.samples import Sample
from surerun_harness.metrics.values import FEWEST_CLUSTERS, MetricValue, measure, summed
from surerun_harness.record import Mode
from surerun_harness.statistics import Cluster, Interval

_Pair = tuple[Tally, Tally]


@dataclass(frozen=True, slots=True)
class Comparison:
    difference: MetricValue
    """B less A. Its `trials` are pairs."""
    baseline: float | None
    candidate: float | None
    only_baseline: int = 0
    only_candidate: int = 0
    mcnemar_p: float | None = None
    """Of the discordant pairs. It can show a difference, and never its absence."""


def paired(a: Sequence[Sample], b: Sequence[Sample]) -> bool:
    """Whether both ran the same trials of the same scenarios, once each."""
    keys_a, keys_b = (sorted((each.mode, each.scenario, each.trial) for each in side) for side in (a, b))
    return keys_a == keys_b and len(set(keys_a)) == len(keys_a)


def compare(
    metric: Metric, mode: Mode, a: Sequence[Sample], b: Sequence[Sample], confidence: float = 0.95
) -> Comparison:
    """The sides must be `paired`. The interval's ends count each side's undecided trials one way and the other."""
    before, after = measure(metric, mode, a), measure(metric, mode, b)
    ordered = (sorted((s for s in side if s.mode == mode), key=lambda s: (s.scenario, s.trial)) for side in (a, b))
    groups: dict[str, list[_Pair]] = {}
    for old, new in zip(*ordered, strict=True):
        groups.setdefault(new.scenario, []).append((metric.tally(old), metric.tally(new)))
    found = replace(after, method="non_inferiority", confidence_level=confidence, value=None, interval=None)
    if before.value is None or after.value is None:
        return Comparison(replace(found, status="not_evaluated"), before.value, after.value)
    ends = [end for favoured in ((1, 0), (0, 1)) for end in _ends(metric, list(groups.values()), favoured, confidence)]
    found = replace(found, value=after.value - before.value, undecided=before.undecided + after.undecided)
    if not ends or min(before.trials, after.trials) < 2:
        return Comparison(replace(found, status="insufficient_data"), before.value, after.value)
    if found.undecided and not metric.proportion:  # what was cut off has no upper bound
        ends += [-inf] * bool(before.undecided) + [inf] * bool(after.undecided)
    found = replace(found, interval=Interval(min(ends), max(ends)))
    table = _table(metric, [pair for group in groups.values() for pair in group], (0, 0))
    if table is None:
        return Comparison(found, before.value, after.value)
    return Comparison(found, before.value, after.value, table[1], table[2], statistics.mcnemar(table[1], table[2]))


def blocks(scenarios: Sequence[str], repeats: int, seed: int = 0) -> Iterator[tuple[str, int, Literal["A", "B"]]]:
    """An order in which to run both sides, so that a provider's bad minute hits both: scenario, trial and side."""
    random = Random(seed)
    for trial in range(repeats):
        for scenario in random.sample(scenarios, len(scenarios)):
            sides: list[Literal["A", "B"]] = ["A", "B"]
            yield from ((scenario, trial, side) for side in random.sample(sides, 2))


def _ends(
    metric: Metric, groups: Sequence[Sequence[_Pair]], favoured: tuple[int, int], confidence: float
) -> list[float]:
    """Of every interval that applies, so that the widest decides."""
    pairs = [pair for group in groups for pair in group]
    ends: list[float] = []
    if table := _table(metric, pairs, favoured):
        ends += statistics.paired_difference(*table, confidence)
    elif metric.proportion:
        ends += statistics.difference(*_sides(pairs, favoured), confidence)
    clusters = [(a, b) for a, b in (_sides(group, favoured) for group in groups) if any(a) or any(b)]
    if len(clusters) >= FEWEST_CLUSTERS:
        ends += statistics.bootstrap_difference(clusters, confidence)
    return ends


def _sides(pairs: Sequence[_Pair], favoured: tuple[int, int]) -> tuple[Cluster, Cluster]:
    sums = [summed(side) for side in zip(*pairs, strict=True)]
    a, b = (Cluster(t.hits + share * t.undecided, t.total) for t, share in zip(sums, favoured, strict=True))
    return a, b


def _table(metric: Metric, pairs: Sequence[_Pair], favoured: tuple[int, int]) -> tuple[int, int, int, int] | None:
    """Both, only A, only B and neither, if each trial is one yes or no."""
    counted = [(a, b) for a, b in pairs if a.total or b.total]
    if not metric.proportion or any((a.total, b.total) != (1, 1) for a, b in counted):
        return None
    cells = Counter((a.hits + favoured[0] * a.undecided, b.hits + favoured[1] * b.undecided) for a, b in counted)
    return cells[1, 1], cells[1, 0], cells[0, 1], cells[0, 0]
