"""Wall time, as cores see it. They sleep with asyncio, so a virtual event loop and a `Clock` replace time entirely."""

import time
from collections.abc import Callable

Clock = Callable[[], int]
"""Returns microseconds since 1970."""

SECOND = 1_000_000


def now() -> int:
    return time.time_ns() // 1000
