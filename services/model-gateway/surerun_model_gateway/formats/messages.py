"""Answers and errors in the format of Anthropic's Messages API."""

from surerun_model_gateway.formats.fields import Json, tool_input
from surerun_model_gateway.formats.writer import Block, Problem, Writer, sse

_STOP_REASONS = {"stop": "end_turn", "tools": "tool_use", "length": "max_tokens", "refusal": "refusal"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "refusal": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_body(problem: Problem) -> Json:
    kind = _ERROR_TYPES.get(problem.status, "invalid_request_error" if problem.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": problem.message, "code": problem.code}}


class MessagesWriter(Writer):
    id_prefix = "msg_"

    def started(self) -> None:
        self._event("message_start", message=self.whole())

    def opened(self, block: Block) -> None:
        self._event("content_block_start", index=block.position, content_block=_content(block))

    def grew(self, block: Block, text: str) -> None:
        kind, name = _DELTAS[block.kind]
        self._event("content_block_delta", index=block.position, delta={"type": kind, name: text})

    def closed(self, block: Block) -> None:
        if block.seal:
            signature = {"type": "signature_delta", "signature": block.seal}
            self._event("content_block_delta", index=block.position, delta=signature)
        self._event("content_block_stop", index=block.position)

    def ended(self) -> None:
        self._event("message_delta", delta=self._ending(), usage=self._usage())
        self._event("message_stop")

    def whole(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": [_content(block) for block in self.blocks], **self._ending(), "usage": self._usage()}

    def broken(self, problem: Problem) -> bytes:
        return sse(error_body(problem), "error")

    def _event(self, kind: str, **fields: object) -> None:
        self.emit({"type": kind, **fields}, kind)

    def _ending(self) -> Json:
        return {"stop_reason": _STOP_REASONS.get(self.finish), "stop_sequence": None}

    def _usage(self) -> Json:
        tokens = self.tokens
        written = tokens.cache_write + tokens.cache_write_1h
        return {
            "input_tokens": tokens.input - tokens.cached - written,
            "cache_read_input_tokens": tokens.cached,
            "cache_creation_input_tokens": written,
            "output_tokens": tokens.output,
        }


def _content(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call_id, "name": block.call.name, "input": tool_input(block.text)}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": block.seal}
    return {"type": "text", "text": block.text}
