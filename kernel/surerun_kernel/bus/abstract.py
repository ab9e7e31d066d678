"""What both buses promise."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from surerun_kernel.topics import Topic

LARGEST_BATCH = 2000
PACE_SECONDS = 0.25
"""The pause between the batches of a topic that is not urgent."""


class Record(NamedTuple):
    key: str
    value: bytes


Deliver = Callable[[list[Record]], Awaitable[None]]


class Bus(Protocol):
    async def consume(self, group: str, topic: Topic, deliver: Deliver) -> None:
        """Delivers the topic's records until cancelled, and waits out outages.

        Each record reaches the group at least once, and one key's records come in the order of their commits. A
        new group starts at the beginning. A record counts as read only when `deliver` has returned.
        """

    async def find_schema(self, topic: Topic, fingerprint: str) -> bytes | None:
        """Looks for a writer schema of this topic on the `schemas` topic. May take seconds."""

    def wake(self, topic: Topic) -> None:
        """Tells consumers that events have been committed. A lost hint only delays them."""
