"""Takes a provider's answer to a client: byte for byte where they speak one format, and translated otherwise."""

import re
from collections.abc import Awaitable, Callable
from itertools import takewhile

from surerun_model_gateway.formats import chat
from surerun_model_gateway.formats.fields import Json
from surerun_model_gateway.formats.writer import Problem, Writer
from surerun_model_gateway.providers.abstract import Tokens
from surerun_model_gateway.providers.openai_wire import Decoder, Reported

_EVENT = re.compile(rb".*?\n\r?\n", re.DOTALL)
_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_NO_CHOICES = re.compile(rb'"choices"\s*:\s*\[\s*\]')
_ERROR = re.compile(rb'"error"\s*:\s*[{"]|_reason"\s*:\s*"(error|insufficient_system)|^event: ?error', re.MULTILINE)


class Relay:
    """Nothing is sent before the first token, so that an early failure can fall back or be an HTTP error. The end
    marker is sent only by `rest`, once the answer is known to be whole.
    """

    def __init__(
        self,
        request: Json,
        model: str,
        decoder: Decoder,
        writer: type[Writer],
        send: Callable[[bytes], Awaitable[None]],
        *,
        native: bool,
    ) -> None:
        self._request, self._model, self._decoder, self._send = request, model, decoder, send
        self._writer_type = writer
        self._streams = bool(request.get("stream"))
        self._hides_usage = self._streams and writer is chat.ChatWriter and not chat.wants_usage(request)
        self._writer = None if native else writer(request, model, decoder)
        self._held = bytearray()
        self._flowing = False

    async def hear(self, chunk: bytes) -> None:
        decoder = self._decoder
        # Some servers stream when asked not to, or the reverse.
        undecided = decoder.streamed is None and self._writer is None
        if undecided and (first := chunk.lstrip()[:1]) and (first == b"{") == self._streams:
            self._writer = self._writer_type(self._request, self._model, decoder)
        if self._writer:
            decoder.feed(chunk)
            if self._streams and not decoder.done and (events := self._writer.so_far()):
                await self._send(events)
            return
        try:
            decoder.feed(chunk)
        except Reported:
            # The provider's own error is not passed on, since it may quote the key.
            if self._flowing:
                heard = _EVENT.findall(self._whole_events(chunk))
                await self._send(self._shown(b"".join(takewhile(lambda event: not _ERROR.search(event), heard))))
            raise
        if decoder.done or not self._streams or not (self._flowing or decoder.speaking):
            self._held += chunk
        elif events := self._shown(self._whole_events(chunk)):
            self._flowing = True
            await self._send(events)

    def rest(self, finish_reason: str, tokens: Tokens) -> bytes:
        if self._writer:
            return self._writer.end(finish_reason, tokens)
        rest = bytes(self._held)
        if not self._streams:
            return rest
        if rest and not rest.endswith((b"\n\n", b"\n\r\n")):
            rest += b"\n\n"
        return self._shown(rest) + (b"" if self._decoder.done else chat.DONE)

    def broken(self, problem: Problem) -> bytes:
        return (self._writer or self._writer_type(self._request, self._model, self._decoder)).broken(problem)

    def _whole_events(self, chunk: bytes) -> bytes:
        """Part of an event is held back, so that an error can follow whatever has been sent."""
        held = self._held
        if not held and chunk.endswith(b"\n\n"):
            return chunk
        searched = max(len(held) - 2, 0) if self._flowing else 0
        held += chunk
        end = max((at + len(gap) for gap in (b"\n\n", b"\n\r\n") if (at := held.rfind(gap, searched)) >= 0), default=0)
        events = bytes(held[:end])
        del held[:end]
        return events

    def _shown(self, events: bytes) -> bytes:
        """Without the usage chunk that only the gateway asked for: many clients take `choices[0]` of every chunk."""
        if not (self._hides_usage and self._decoder.tokens):
            return events
        for found in reversed(list(_NO_CHOICES.finditer(events))):
            before = max(events.rfind(b"\n\n", 0, found.start()), events.rfind(b"\n\r\n", 0, found.start()))
            start = events.index(b"\n", before + 1) + 1 if before >= 0 else 0
            if (event := _EVENT.match(events, start)) and _USAGE.search(event[0]):
                events = events[:start] + events[event.end() :]
        return events
