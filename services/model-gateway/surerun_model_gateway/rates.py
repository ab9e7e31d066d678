"""Rate limits, as buckets that hold a minute's worth and refill evenly.

Replicas share nothing but their number: each enforces an equal part of every limit.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cachetools import LRUCache

from surerun_kernel.clock import SECOND, Clock
from surerun_kernel.definitions.models import RateLimit
from surerun_model_gateway.calls import Refused


@dataclass(slots=True)
class _Bucket:
    level: float
    filled_at: int


@dataclass(slots=True)
class Permit:
    """What one call has drawn."""

    requests: list[_Bucket]
    tokens: list[_Bucket]
    expected: int = 0

    def count(self, tokens: int) -> None:
        """Replaces the count so far. It may overdraw a bucket, which later calls then wait for."""
        for bucket in self.tokens:
            bucket.level -= tokens - self.expected
        self.expected = tokens

    def give_back(self) -> None:
        """For a call that reached no provider."""
        self.count(0)
        for bucket in self.requests:
            bucket.level += 1


class Rates:
    def __init__(self, clock: Clock, replicas: Callable[[], int]) -> None:
        self._clock = clock
        self._replicas = replicas
        self._buckets: LRUCache[tuple[str, ...], _Bucket] = LRUCache(200_000)

    def admit(self, tenant: str, key_id: str, limits: Iterable[RateLimit]) -> Permit:
        """Draws on every limit that applies, or on none."""
        permit, now = Permit([], []), self._clock()
        wait, reason = 0.0, ""
        for limit in limits:
            if limit.key not in (None, key_id):
                continue
            for unit, per_minute, drawn in (
                ("requests", limit.requests_per_minute, permit.requests),
                ("tokens", limit.tokens_per_minute, permit.tokens),
            ):
                if per_minute:
                    share = per_minute / self._replicas()
                    bucket = self._refill((tenant, limit.name, unit, key_id if limit.per_key else ""), share, now)
                    drawn.append(bucket)
                    if (seconds := (1 - bucket.level) * 60 / share) > wait:
                        wait, reason = seconds, f"`{limit.name}` ({per_minute:,} {unit} a minute)"
        if wait:
            raise Refused("rate_limited", f"The rate limit {reason} has been reached. Slow down, or raise it.", wait)
        for bucket in permit.requests:
            bucket.level -= 1
        return permit

    def _refill(self, key: tuple[str, ...], per_minute: float, now: int) -> _Bucket:
        capacity = max(per_minute, 1)
        bucket = self._buckets.setdefault(key, _Bucket(capacity, now))
        bucket.level = min(capacity, bucket.level + max(now - bucket.filled_at, 0) * per_minute / (60 * SECOND))
        bucket.filled_at = now
        return bucket
