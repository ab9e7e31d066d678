"""Percentiles, and Little's law."""

from collections.abc import Collection
from fractions import Fraction

FEWEST_SAMPLES = 20
_SETTLED_FROM = {95: 200, 99: 2000}


def percentile(values: Collection[float], percent: int) -> float | None:
    """Always one of the values. None if there are under 20."""
    return sorted(values)[rank(len(values), percent)] if len(values) >= FEWEST_SAMPLES else None


def rank(n: int, percent: int) -> int:
    """In fractions, so that a half is exactly a half, and goes to the even index."""
    return round(Fraction(percent * (n - 1), 100))


def settled_from(percent: int) -> int:
    """With fewer samples the percentile is provisional."""
    return _SETTLED_FROM.get(percent, FEWEST_SAMPLES)


def in_flight(rate_per_second: float, latency_seconds: float) -> float:
    """The mean, in a steady state."""
    return rate_per_second * latency_seconds
