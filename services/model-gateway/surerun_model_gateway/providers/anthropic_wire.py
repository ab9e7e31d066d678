"""Decodes an answer of Anthropic's Messages API, streamed or whole, into a chat message."""

from typing import Any

from surerun_model_gateway.providers.abstract import Tokens
from surerun_model_gateway.providers.openai_wire import Decoder, Reported, as_text, count_of

_FINISH = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "content_filter",
}


class MessagesDecoder(Decoder):
    """Thinking is kept as `thinking_blocks`. Blocks of tools that the provider itself ran are passed over.

    A signature holds only while its block stays in its place, so each has `after`: how many characters of text and
    how many calls came before it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[int, dict[str, Any]] = {}
        self._thoughts: list[dict[str, Any]] = []
        self._usage: dict[str, Any] = {}
        self._stop_reason = ""
        self._pieces_counted = self._characters = 0

    def reasoning(self) -> dict[str, Any]:
        return {"thinking_blocks": list(self._thoughts)} if self._thoughts else {}

    def _take(self, events: list[Any], key: str) -> None:
        for event in events:
            match event.get("type"):
                case "content_block_delta":
                    self._grow(event["index"], event["delta"])
                case "content_block_start":
                    self._start(event["index"], event["content_block"])
                case "content_block_stop":
                    self._stop(event["index"])
                case "message_start":
                    self._answered, self._usage = True, event["message"].get("usage") or {}
                case "message_delta":
                    self._conclude(event["delta"].get("stop_reason"), event.get("usage") or {})
                case "message_stop":
                    self.done, self._finish = True, _FINISH.get(self._stop_reason, "stop")
                    return
                case "message":
                    self._take_whole(event)
                case _ if event.get("error"):
                    raise Reported(event["error"])

    def _take_whole(self, message: dict[str, Any]) -> None:
        for index, block in enumerate(message["content"]):
            self._start(index, block)
            self._stop(index)
        self._conclude(message.get("stop_reason"), message.get("usage") or {})
        self._answered, self._finish = True, _FINISH.get(self._stop_reason, "stop")

    def _start(self, index: int, block: dict[str, Any]) -> None:
        self._open[index] = block
        match block["type"]:
            case "text":
                self._say("text", block["text"])
            case "tool_use":
                call = {"index": index, "id": block["id"], "function": {"name": block["name"]}}
                self._take_call(call, streamed=False)
            case "thinking" | "redacted_thinking":
                self._characters += sum(map(len, self._text[self._pieces_counted :]))
                self._pieces_counted = len(self._text)
                block["after"] = [self._characters, len(self._calls)]
                self._think(as_text(block.get("thinking", "")))
            case _:
                self._spoke = True

    def _grow(self, index: int, delta: dict[str, Any]) -> None:
        block = self._open[index]
        match delta["type"]:
            case "text_delta":
                self._say("text", delta["text"])
            case "thinking_delta":
                block.setdefault("deltas", []).append(thought := as_text(delta["thinking"]))
                self._think(thought)
            case "signature_delta":
                block["signature"] = delta["signature"]
            case "input_json_delta" if block["type"] == "tool_use":
                self._add_arguments(index, delta["partial_json"])

    def _stop(self, index: int) -> None:
        block = self._open.pop(index)
        if block["type"] == "tool_use" and not self._call_at[index].arguments:
            self._add_arguments(index, block.get("input") or {})
        elif "after" in block:
            if deltas := block.pop("deltas", None):
                block["thinking"] = block.get("thinking", "") + "".join(deltas)
            self._thoughts.append(block)

    def _add_arguments(self, index: int, arguments: object) -> None:
        self._take_call({"index": index, "function": {"arguments": arguments}}, streamed=True)

    def _conclude(self, stop_reason: object, usage: dict[str, Any]) -> None:
        """The counts are totals so far, and one that is left out stands as `message_start` gave it."""
        self._stop_reason = str(stop_reason or "")
        self._usage |= {name: count for name, count in usage.items() if count is not None}
        if "output_tokens" in usage:
            self.tokens, self._usage_is_final = _count(self._usage), bool(stop_reason)
            self.reasoning_tokens = count_of(self._usage.get("output_tokens_details") or {}, "thinking_tokens")


def _count(usage: dict[str, Any]) -> Tokens | None:
    cached, written = count_of(usage, "cache_read_input_tokens"), count_of(usage, "cache_creation_input_tokens")
    for_an_hour = min(count_of(usage.get("cache_creation") or {}, "ephemeral_1h_input_tokens"), written)
    read, output = count_of(usage, "input_tokens") + cached + written, count_of(usage, "output_tokens")
    return Tokens(read, output, cached, written - for_an_hour, for_an_hour) if read + output else None
