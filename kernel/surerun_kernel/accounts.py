"""The names of the ledger's accounts. An account is a scope and a period, such as `app:support/2027-01`."""

from datetime import date, timedelta
from functools import lru_cache

from surerun_kernel.clock import SECOND

PERIODS = ("day", "month", "total")


@lru_cache(4096)
def account_name(period: str, day: str, app: str | None = None, key: str | None = None) -> str:
    scope = f"app:{app}" if app else f"key:{key}" if key else "tenant"
    return f"{scope}/{day if period == 'day' else day[:7] if period == 'month' else 'total'}"


def day_of(now: int) -> str:
    """The date in UTC."""
    return _date(now // (86400 * SECOND))


@lru_cache(2)
def _date(days: int) -> str:
    return (date(1970, 1, 1) + timedelta(days)).isoformat()
