"""The cluster bootstrap. Repeats of one scenario are alike, so whole scenarios are drawn, and never single trials."""

from collections.abc import Iterator, Sequence
from itertools import chain
from math import fsum, inf
from typing import Any, NamedTuple

from surerun_harness.statistics.proportions import Interval
from surerun_harness.statistics.ranks import rank

RESAMPLES = 2000


class Cluster(NamedTuple):
    """One scenario's part of a ratio. To average or weight scenarios, give its own rate and 1, times its weight."""

    numerator: float
    denominator: float


def estimate(clusters: Sequence[Cluster]) -> float:
    return fsum(each.numerator for each in clusters) / fsum(each.denominator for each in clusters)


def bootstrap(clusters: Sequence[Cluster], confidence: float = 0.95, seed: int = 0) -> Interval:
    """The percentile interval of `estimate`. The same seed gives the same interval."""
    import numpy

    table = numpy.array(clusters, dtype=float)
    sums = (each for draws in _draws(len(clusters), seed) for each in table[draws].sum(axis=1).tolist())
    return _middle([top / bottom if bottom else inf for top, bottom in sums], confidence)


def bootstrap_difference(
    clusters: Sequence[tuple[Cluster, Cluster]], confidence: float = 0.95, seed: int = 0
) -> Interval:
    """Of B's estimate less A's. A scenario is drawn for both sides at once; a draw that leaves one empty is void."""
    import numpy

    table = numpy.array(clusters, dtype=float)
    sums = (each for draws in _draws(len(clusters), seed) for each in table[draws].sum(axis=1).tolist())
    return _middle([b[0] / b[1] - a[0] / a[1] for a, b in sums if a[1] and b[1]], confidence)


def bootstrap_percentile(
    clusters: Sequence[Sequence[float]], percent: int, confidence: float = 0.95, seed: int = 0
) -> Interval:
    import numpy

    values = numpy.concatenate([numpy.array(each, dtype=float) for each in clusters])
    order = values.argsort()
    owners = numpy.repeat(numpy.arange(len(clusters)), [len(each) for each in clusters])[order]
    drawn = []
    for draw in chain.from_iterable(_draws(len(clusters), seed)):
        reached = numpy.bincount(draw, minlength=len(clusters))[owners].cumsum()
        drawn.append(values[order[reached.searchsorted(rank(int(reached[-1]), percent), side="right")]])
    return _middle(drawn, confidence)


def _draws(n: int, seed: int) -> Iterator[Any]:
    """A hundred at a time. `RandomState` gives the same stream in every version of numpy."""
    from numpy.random import RandomState

    random = RandomState(seed)
    for _ in range(RESAMPLES // 100):
        yield random.randint(n, size=(100, n))


def _middle(drawn: list[Any], confidence: float) -> Interval:
    drawn.sort()
    tail = int(len(drawn) * (1 - confidence) / 2)
    return Interval(float(drawn[tail]), float(drawn[-1 - tail]))
