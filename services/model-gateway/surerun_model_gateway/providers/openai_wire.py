"""Decodes a chat completion, streamed or whole. Bytes go in and a result comes out; nothing here does I/O."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from surerun_model_gateway.providers.abstract import Completion, Tokens
from surerun_model_gateway.providers.sse import Events, dump_json, parse_json, well_formed

MAX_RESPONSE_BYTES = 64 << 20
"""Room for 200,000 tokens that arrive one to an event."""
MAX_MESSAGE_BYTES = 4 << 20
MAX_TOOL_CALLS = 1024
"""The runtime answers every call of a turn, on the event loop that all runs share."""

_FINISH = {"length": "length", "max_tokens": "length", "model_length": "length", "content_filter": "refusal"}
SHAPE_ERRORS = (ValueError, TypeError, AttributeError, LookupError, RecursionError)


class Malformed(Exception):
    """The bytes are not an answer in the provider's format."""


class Cut(Exception):
    """The response ended before the answer did."""


class TooLarge(Exception):
    pass


class Reported(Exception):
    """The provider put an error in a response whose status was 200."""

    def __init__(self, error: object) -> None:
        self.error = error


@dataclass(slots=True, eq=False)
class ToolCall:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: object = None

    def encode(self) -> dict[str, object]:
        function = {"name": self.name, "arguments": "".join(self.arguments) or "{}"}
        call: dict[str, object] = {"id": self.id, "type": "function", "function": function}
        return call | {"extra_content": self.extra_content} if self.extra_content else call


Kind = Literal["text", "refusal", "thought", "call"]


class Piece(NamedTuple):
    """The next part of an answer, whichever provider gave it. A call's text is part of its arguments."""

    kind: Kind
    text: str
    call: ToolCall | None = None


class Decoder:
    def __init__(self) -> None:
        self.pieces: list[Piece] | None = None
        """Set to a list to have the answer's parts added to it as they arrive."""
        self.reasoning_tokens = 0
        self._spoke = False
        """Something other than text or a call has arrived."""
        self._usage_is_final = False
        self.done = False
        """The stream's end marker has arrived."""
        self.tokens: Tokens | None = None
        self._events = Events()
        self._whole: list[bytes] | None = None
        self._begun = False
        self._size = 0
        self._answered = False
        self._finish = ""
        self._refused = False
        self._text: list[str] = []
        self._shown = 0
        self._calls: list[ToolCall] = []
        self._call_at: dict[object, ToolCall] = {}
        self._reasoning: list[str] = []
        self._details: dict[object, list[dict[str, Any]]] = {}
        self._extra_content: object = None

    @property
    def streamed(self) -> bool | None:
        """None until the first byte has told."""
        return self._whole is None if self._begun else None

    @property
    def speaking(self) -> bool:
        """The first token has arrived."""
        return self._spoke or bool(self._calls) or any(self._text)

    @property
    def final_tokens(self) -> Tokens | None:
        """Some servers put a running count in every event, which says nothing of what a cut answer will cost."""
        return self.tokens if self._usage_is_final else None

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_RESPONSE_BYTES:
            raise TooLarge
        # Servers mislabel their content type, but a stream never starts with a brace.
        if not self._begun and (chunk := chunk.lstrip()):
            self._begun = True
            self._whole = [] if chunk.startswith(b"{") else None
        if self._whole is not None:
            self._whole.append(chunk)
        elif not self.done:
            try:
                self._take(self._events.feed(chunk), "delta")
            except SHAPE_ERRORS as error:
                raise Malformed from error
            self.done |= self._events.done

    def new_text(self) -> str:
        """The answer's text since the last call."""
        text = "".join(self._text[self._shown :])
        if not text.isascii() and "\ud800" <= text[-1] <= "\udbff":
            # Half a character waits for its other half.
            self._text[self._shown :] = text[:-1], text[-1]
            self._shown += 1
            return well_formed(text[:-1])
        self._shown = len(self._text)
        return text if text.isascii() else well_formed(text)

    def finish(self) -> Completion:
        """Call once `done` is set or the response has ended in good order."""
        if self._whole is not None:
            try:
                self._take([parse_json(b"".join(self._whole))], "message")
            except SHAPE_ERRORS as error:
                raise Malformed from error
        elif not self.done:
            try:
                self.feed(b"\n\n")
            except Malformed:
                raise Cut from None
            # Some servers send no `[DONE]`, and others no finish reason; either one marks the end.
            if not self.done and not self._finish and (self._answered or not self._begun):
                raise Cut
        if not self._answered:
            raise Malformed
        message = self.message()
        if len(message) > MAX_MESSAGE_BYTES:
            raise TooLarge
        return Completion(message, "refusal" if self._refused else _FINISH.get(self._finish, "stop"), self.tokens)

    def partial(self) -> bytes:
        message = self.message() if self._answered else b""
        return message if len(message) <= MAX_MESSAGE_BYTES else b""

    def message(self) -> bytes:
        text = "".join(self._text)
        message: dict[str, object] = {"role": "assistant", "content": (text or None) if self._calls else text}
        if self._calls:
            message["tool_calls"] = [call.encode() for call in self._calls]
        return dump_json(message | self.reasoning())

    def reasoning(self) -> dict[str, Any]:
        """The fields of the message that the provider wants back on the next turn."""
        fields: dict[str, Any] = {}
        # DeepSeek's, OpenRouter's and Gemini's, in this order.
        if self._reasoning:
            fields["reasoning_content"] = "".join(self._reasoning)
        if self._details:
            fields["reasoning_details"] = [_join_detail(pieces) for pieces in self._details.values()]
        if self._extra_content:
            fields["extra_content"] = self._extra_content
        return fields

    def _take(self, events: list[Any], key: str) -> None:
        add_text, quiet = self._text.append, self.pieces is None
        for event in events:
            for choice in event.get("choices") or ():
                if choice.get("index"):
                    continue
                self._answered = True
                if delta := choice.get(key):
                    if quiet and len(delta) == 1 and type(content := delta.get("content")) is str:
                        add_text(content)
                    else:
                        self._take_delta(delta, streamed=key == "delta")
                if reason := choice.get("finish_reason"):
                    self._finish = str(reason)
                    if reason in ("error", "insufficient_system_resource"):
                        event.setdefault("error", choice.get("error") or f"the answer ended with `{reason}`")
            if usage := event.get("usage"):
                self.tokens = _count(usage) or self.tokens
                self._usage_is_final = bool(self._finish or event.get("error"))
                if details := usage.get("completion_tokens_details"):
                    self.reasoning_tokens = count_of(details, "reasoning_tokens")
            if event.get("error"):
                raise Reported(event["error"])

    def _take_delta(self, delta: dict[str, Any], *, streamed: bool) -> None:
        if isinstance(thought := delta.get("reasoning_content") or delta.get("reasoning"), str) and thought:
            self._think(thought)
        elif delta.get("audio") or delta.get("function_call"):  # these only ever pass through
            self._spoke = True
        content = delta.get("content")
        if isinstance(content, list):  # Mistral's
            for part in content:
                if part.get("type") == "text":
                    self._say("text", part["text"])
                elif part.get("type") == "thinking":
                    self._think("".join(inner.get("text", "") for inner in part["thinking"]))
        elif content:
            self._say("text", content)
        if refusal := delta.get("refusal"):
            self._refused = True
            self._say("refusal", refusal)
        for piece in delta.get("tool_calls") or ():
            self._take_call(piece, streamed=streamed)
        if isinstance(reasoning := delta.get("reasoning_content"), str):
            self._reasoning.append(reasoning)
        for detail in delta.get("reasoning_details") or ():
            place = (detail.get("index"), detail.get("type"), detail.get("id")) if streamed else len(self._details)
            self._details.setdefault(place, []).append(detail)
        self._extra_content = delta.get("extra_content") or self._extra_content

    def _say(self, kind: Kind, text: object) -> None:
        self._text.append(said := as_text(text))
        if said and self.pieces is not None:
            self.pieces.append(Piece(kind, said))

    def _think(self, thought: str) -> None:
        self._spoke = True
        if self.pieces is not None:
            self.pieces.append(Piece("thought", thought))

    def _take_call(self, piece: dict[str, Any], *, streamed: bool) -> None:
        function = piece.get("function") or {}
        call_id, name, index = str(piece.get("id") or ""), as_text(function.get("name") or ""), piece.get("index") or 0
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)

        call = self._call_at.get((index, call_id)) or self._call_at.get(index)
        if call is None or not streamed or _starts_another(call, call_id, name, arguments):
            if len(self._calls) == MAX_TOOL_CALLS:
                raise TooLarge
            call = ToolCall(call_id)
            self._calls.append(call)
        self._call_at[index] = call
        if call_id:
            call.id = call.id or call_id
            self._call_at[index, call_id] = call
        call.name = call.name or name
        call.extra_content = piece.get("extra_content") or call.extra_content
        if arguments:
            call.arguments.append(arguments)
        if self.pieces is not None:
            self.pieces.append(Piece("call", arguments, call))


class EmbeddingsDecoder(Decoder):
    """Reads only the usage."""

    def _take(self, events: list[Any], key: str) -> None:
        for event in events:
            if event.get("error"):
                raise Reported(event["error"])
            self._answered = key == "message" and isinstance(event["data"], list)
            usage = event.get("usage") or {}
            if read := count_of(usage, "prompt_tokens") or count_of(usage, "total_tokens"):
                self.tokens = Tokens(read, 0)


def _starts_another(call: ToolCall, call_id: str, name: str, arguments: str) -> bool:
    """Some servers give every call index 0, some send no ids, and some repeat the id and name in every piece."""
    if not (name and call.name):
        return False
    if name != call.name or (call_id and call.id and call_id != call.id):
        return True
    closed = bool(call.arguments) and call.arguments[-1].rstrip().endswith("}")
    return closed and arguments.lstrip().startswith("{")


def _count(usage: dict[str, Any]) -> Tokens | None:
    prompt, completion, total = usage.get("prompt_tokens"), usage.get("completion_tokens"), usage.get("total_tokens")
    if type(prompt) is not int or type(completion) is not int:
        return None
    # Gemini and xAI bill reasoning tokens but count them in the total alone.
    output = max(completion, total - prompt) if type(total) is int else completion
    if not (0 <= prompt < 2**31 and 0 <= output < 2**31 and prompt + output):
        return None
    if not (details := usage.get("prompt_tokens_details")):
        return Tokens(prompt, output)
    cached = min(count_of(details, "cached_tokens"), prompt)
    return Tokens(prompt, output, cached, min(count_of(details, "cache_write_tokens"), prompt - cached))


def count_of(usage: dict[str, Any], name: str) -> int:
    """0 for a count that is missing or makes no sense."""
    count = usage.get(name)
    return count if type(count) is int and 0 <= count < 2**29 else 0


def _join_detail(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    detail = {key: value for piece in pieces for key, value in piece.items() if value not in ("", None)}
    for key in ("text", "summary"):
        if any(key in piece for piece in pieces):
            detail[key] = "".join(str(piece.get(key) or "") for piece in pieces)
    return detail


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("text was expected")
    return value
