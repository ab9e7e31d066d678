"""The sending half of a batched stream."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

_FULL_FRAME_BYTES = 2 * 1024 * 1024


class Outgoing:
    """Gathers items into frames. Whatever arrives while one frame is being written goes into the next."""

    def __init__(self, new_frame: Callable[[], Any]) -> None:
        self._new_frame = new_frame
        self._frames: list[Any] = []
        self._size = 0
        self._ready = asyncio.Event()

    def frame(self, size: int) -> Any:
        """The frame to which an item of this size is to be added, before the caller next yields."""
        if not self._frames or self._size > _FULL_FRAME_BYTES:
            self._frames.append(self._new_frame())
            self._size = 0
            self._ready.set()
        self._size += size
        return self._frames[-1]

    async def pump(self, write: Callable[[Any], Awaitable[None]]) -> None:
        while True:
            await self._ready.wait()
            self._ready.clear()
            frames, self._frames = self._frames, []
            for frame in frames:
                await write(frame)
