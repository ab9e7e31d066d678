"""A run's events as one stream, however often the connection breaks."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from surerun.errors import Unavailable
from surerun.transport import Transport
from surerun.v1.runs_pb2 import RunEvent, WatchRunRequest, WatchRunResponse

_HEALTHY_SECONDS = 10  # a quiet stream that stays open this long has ended the outage before it


async def events(transport: Transport, run: str, after: int) -> AsyncGenerator[RunEvent]:
    tokens = _Tokens()
    failed_at = None
    while True:
        opened_at = time.monotonic()
        try:
            async with aclosing(transport.stream(WatchRunRequest(id=run, after=after), WatchRunResponse)) as stream:
                async for response in stream:
                    event = response.event
                    if event.HasField("sequence"):
                        after = event.sequence
                    elif not tokens.keep_unseen(event):
                        continue
                    failed_at = None
                    yield event
            return
        except Unavailable as error:
            if failed_at is None or time.monotonic() - opened_at > _HEALTHY_SECONDS:
                failed_at = time.monotonic()
            await transport.pause(error, failed_at)
            tokens.rewind()


class _Tokens:
    """A new stream repeats the current attempt's text from its start, and may cut it into other pieces."""

    def __init__(self) -> None:
        self._attempt = (0, 0, 0)
        self._delivered = 0
        self._position = 0

    def rewind(self) -> None:
        self._position = 0

    def keep_unseen(self, token: RunEvent) -> bool:
        """Cuts off what was delivered before, and says whether anything is left."""
        attempt = (token.step, token.attempt, token.epoch)
        if attempt != self._attempt:
            self._attempt, self._delivered, self._position = attempt, 0, 0
        text = token.content.text
        token.content.text = text[self._delivered - self._position :]
        self._position += len(text)
        self._delivered = max(self._delivered, self._position)
        return bool(token.content.text)
