"""Puts an answer's pieces in order, as one block after another, for a client's format to write."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from surerun_model_gateway.formats import reasoning
from surerun_model_gateway.formats.fields import Json
from surerun_model_gateway.providers.abstract import Tokens
from surerun_model_gateway.providers.openai_wire import Decoder, Kind, Piece, ToolCall
from surerun_model_gateway.providers.sse import dump_json, parse_json


class Problem(NamedTuple):
    status: int
    code: str
    message: str
    retryable: bool = False
    retry_after: float = 0


@dataclass(slots=True)
class Block:
    kind: Kind
    position: int
    call: ToolCall | None = None
    call_id: str = ""
    """Never empty, and unique in the answer, whatever the provider sent."""
    texts: list[str] = field(default_factory=list)
    seal: str = ""

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Writer(ABC):
    id_prefix: ClassVar[str]
    seals: ClassVar[bool] = True

    def __init__(self, request: Json, model: str, decoder: Decoder) -> None:
        self.id = f"{self.id_prefix}{secrets.token_hex(12)}"
        self.created = int(time.time())
        self.request, self.model, self.decoder = request, model, decoder
        self.blocks: list[Block] = []
        self.finish = ""
        """At the end: `stop`, `tools`, `length` or `refusal`."""
        self.tokens = Tokens(0, 0)
        self._streams = bool(request.get("stream"))
        self._pieces: list[Piece] = []
        decoder.pieces = self._pieces
        self._out: list[bytes] = []
        self._open: Block | None = None
        self._waiting: list[Piece] = []
        self._half = ""
        self._sealed: Json = {}
        self._call_ids: set[str] = set()
        self._called: dict[ToolCall, None] = {}

    def so_far(self) -> bytes:
        """The events for what the decoder has read since the last call."""
        for piece in self._pieces:
            if self._must_wait(piece):
                self._waiting.append(piece)
            else:
                self._take(piece)
        self._pieces.clear()
        return self._flush()

    def end(self, finish_reason: str, tokens: Tokens) -> bytes:
        """The rest of the stream, or the whole answer."""
        self._out.append(self.so_far())
        later: dict[object, list[Piece]] = {self._open.call if self._open else None: []}
        for piece in self._waiting:
            later.setdefault(piece.call, []).append(piece)
        for pieces in later.values():
            for piece in pieces:
                self._take(piece)
        self._close()
        if self.seals and self._unsealed():
            self._take(Piece("thought", ""))
            self._close()
        # Some providers say `stop` after a call, and the tool would never run.
        self.finish = "tools" if self._called and finish_reason == "stop" else finish_reason
        self.tokens = tokens
        if not self._streams:
            return dump_json(self.whole())
        if not self.blocks:
            self.started()
        self.ended()
        return self._flush()

    def emit(self, event: Json, name: str = "") -> None:
        self._out.append(sse(event, name))

    def _flush(self) -> bytes:
        out = b"".join(self._out)
        self._out.clear()
        return out

    def _must_wait(self, piece: Piece) -> bool:
        """Providers interleave parallel calls, but a block that has been closed cannot be added to."""
        block = self._open
        if block and block.call and piece.call is block.call:
            return False
        if self._waiting or (piece.call and not piece.call.name):
            return True
        return bool(block and block.call and not _is_json(block.text))

    def _take(self, piece: Piece) -> None:
        block = self._open
        if block is None or block.kind != piece.kind or block.call is not piece.call:
            if piece.call in self._called and not piece.text.strip():
                return
            block = self._begin(piece)
        text, self._half = self._half + piece.text, ""
        if text and "\ud800" <= text[-1] <= "\udbff":  # half a character waits for its other half
            text, self._half = text[:-1], text[-1]
        self._add(block, text)

    def _add(self, block: Block, text: str) -> None:
        if text:
            block.texts.append(text)
            if self._streams:
                self.grew(block, text)

    def _begin(self, piece: Piece) -> Block:
        self._close()
        if self._streams and not self.blocks:
            self.started()
        block = self._open = Block(piece.kind, len(self.blocks), piece.call)
        if call := piece.call:
            block.call_id = call.id if call.id and call.id not in self._call_ids else f"call_{secrets.token_hex(12)}"
            self._call_ids.add(block.call_id)
            self._called[call] = None
        self.blocks.append(block)
        if self._streams:
            self.opened(block)
        return block

    def _close(self) -> None:
        if (block := self._open) is None:
            return
        self._add(block, self._half or ("{}" if block.call and not block.texts else ""))
        self._open, self._half = None, ""
        if block.kind == "thought" and self.seals:
            block.seal = reasoning.seal(self._unsealed())
            self._sealed = self._reasoning()
        if self._streams:
            self.closed(block)

    def _reasoning(self) -> Json:
        extras = [call.extra_content for call in self._called]
        return self.decoder.reasoning() | ({"calls": extras} if any(extras) else {})

    def _unsealed(self) -> Json:
        return {name: value for name, value in self._reasoning().items() if self._sealed.get(name) != value}

    @abstractmethod
    def started(self) -> None: ...

    @abstractmethod
    def opened(self, block: Block) -> None: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def closed(self, block: Block) -> None: ...

    @abstractmethod
    def ended(self) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def broken(self, problem: Problem) -> bytes:
        """Ends a stream that has begun, in a way that no client takes for a whole answer."""


def sse(event: Json, name: str = "") -> bytes:
    data = b"data: %b\n\n" % dump_json(event)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def _is_json(text: str) -> bool:
    try:
        parse_json(text.encode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
