"""Tells who holds a key, by asking control as seldom as is safe."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from cachetools import FIFOCache

from surerun_internal.v1.authority_pb2 import GetKeysRequest, GetKeysResponse
from surerun_kernel.authority import FRESH_SECONDS
from surerun_kernel.batching import Batcher
from surerun_kernel.identity import Caller, key_digest

STRANGERS_PAUSE = 0.05
"""The least time between two questions about keys that have never been valid here."""

_Answer = tuple[float, Caller | None]


class Keyring:
    """An answer is used until one second after it was asked for.

    Keys that were valid when last seen are asked about apart from all others, which share one paced and bounded
    queue. So a flood of made-up keys neither loads control nor delays a key that is in use.
    """

    def __init__(self, ask: Callable[[GetKeysRequest], Awaitable[GetKeysResponse]]) -> None:
        self._ask = ask
        self._known: FIFOCache[bytes, _Answer] = FIFOCache(100_000)
        self._regulars = Batcher(self._look_up)
        self._strangers = Batcher(partial(self._look_up, paced=True), largest=1000, capacity=5000)
        self._next_question = 0.0

    async def holder(self, key: str) -> Caller | None:
        """Raises `Unavailable` when control cannot be asked."""
        digest = key_digest(key)
        known = self._known.get(digest)
        if known and known[0] > asyncio.get_running_loop().time():
            return known[1]
        return await (self._regulars if known else self._strangers).submit(digest)

    async def _look_up(self, digests: list[bytes], *, paced: bool = False) -> list[Caller | None]:
        now = asyncio.get_running_loop().time
        if paced:
            await asyncio.sleep(self._next_question - now())
            self._next_question = now() + STRANGERS_PAUSE
        stale_at = now() + FRESH_SECONDS
        response = await self._ask(GetKeysRequest(digests=set(digests)))
        holders = {
            key.digest: Caller(key.tenant, key.id, key.subject, tuple(key.groups), frozenset(key.scopes))
            for key in response.keys
        }
        for digest in digests:
            if digest in holders:
                self._known[digest] = stale_at, holders[digest]
            else:
                self._known.pop(digest, None)
        return [holders.get(digest) for digest in digests]
