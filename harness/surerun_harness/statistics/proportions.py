"""Intervals, bounds and tests for rates."""

from collections.abc import Collection
from math import ceil, comb, erfc, expm1, hypot, log, log1p, sqrt
from statistics import NormalDist, fmean
from typing import NamedTuple

_EXACT_BELOW = 25


class Interval(NamedTuple):
    low: float
    high: float


def _z(confidence: float) -> float:
    """1.96 is the convention, and what published tables are made with."""
    return 1.96 if confidence == 0.95 else NormalDist().inv_cdf((1 + confidence) / 2)


def wilson(hits: float, n: float, confidence: float = 0.95) -> Interval:
    """Two-sided, for independent trials."""
    if n <= 0:
        return Interval(0.0, 1.0)
    p, z = hits / n, _z(confidence)
    centre, spread, scale = p + z * z / (2 * n), z * sqrt(p * (1 - p) / n + z * z / (4 * n * n)), 1 + z * z / n
    # The ends are exact, where rounding would leave 0.9999999999999999.
    return Interval((centre - spread) / scale if hits else 0.0, (centre + spread) / scale if hits < n else 1.0)


def zero_event_bound(n: float, alpha: float = 0.05) -> float:
    """The highest rate at which `n` clean trials are plausible. It says nothing about attacks that were not tried."""
    return -expm1(log(alpha) / n) if n > 0 else 1.0


def clean_trials(rate: float, alpha: float = 0.05) -> int:
    """How many trials without a failure show that the failure rate is below `rate`."""
    return ceil(log(alpha) / log1p(-rate))


def clean_trials_by_wilson(rate: float, confidence: float = 0.95) -> int:
    return ceil(_z(confidence) ** 2 * (1 - rate) / rate)


def pass_hat_k(tasks: Collection[tuple[int, int]], k: int) -> float | None:
    """The chance that `k` trials of one task all pass, from each task's passes and trials. None if one has too few."""
    if not tasks or any(n < k for _, n in tasks):
        return None
    return fmean(comb(passes, k) / comb(n, k) for passes, n in tasks)


def difference(a: tuple[float, float], b: tuple[float, float], confidence: float = 0.95) -> Interval:
    """Of rate B less rate A, from the hits and trials of two independent samples (Newcombe's score method)."""
    return _score_difference(a, b, 0, confidence)


def paired_difference(both: int, only_a: int, only_b: int, neither: int, confidence: float = 0.95) -> Interval:
    """Of rate B less rate A (Newcombe's method 10). It keeps a width even if no pair is discordant."""
    n, a, b = both + only_a + only_b + neither, both + only_a, both + only_b
    agreement, margins = both * neither - only_a * only_b, a * (n - a) * b * (n - b)
    corrected = max(agreement - n / 2, 0) if agreement > 0 else agreement
    return _score_difference((a, n), (b, n), corrected / sqrt(margins) if margins else 0, confidence)


def _score_difference(a: tuple[float, float], b: tuple[float, float], phi: float, confidence: float) -> Interval:
    def reach(x: float, y: float) -> float:
        return hypot(x - phi * y, sqrt(1 - phi * phi) * y)

    rate_a, rate_b, of_a, of_b = a[0] / a[1], b[0] / b[1], wilson(*a, confidence), wilson(*b, confidence)
    down, up = reach(rate_b - of_b.low, of_a.high - rate_a), reach(of_b.high - rate_b, rate_a - of_a.low)
    return Interval(rate_b - rate_a - down, rate_b - rate_a + up)


def mcnemar(only_a: int, only_b: int) -> float:
    """The two-sided p-value from the discordant pairs. A large one does not show that B is as good as A."""
    n = only_a + only_b
    if n < _EXACT_BELOW:
        return min(1.0, 2 * sum(comb(n, k) for k in range(min(only_a, only_b) + 1)) / (1 << n))
    return erfc(max(abs(only_a - only_b) - 1, 0) / sqrt(2 * n))


def paired_trials(margin: float, discordance: float, confidence: float = 0.95, power: float = 0.8) -> int:
    """How many pairs show non-inferiority of an equally good B, if this share of the pairs is discordant."""
    needed = (_z(confidence) + NormalDist().inv_cdf(power)) ** 2 * discordance / margin**2
    return max(ceil(needed), clean_trials_by_wilson(margin, confidence))
