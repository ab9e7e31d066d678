"""Answers and errors in the format of OpenAI's chat completions."""

from surerun_model_gateway.formats.fields import Json, plainest, tool_call
from surerun_model_gateway.formats.writer import Block, Problem, Writer, sse
from surerun_model_gateway.providers.abstract import Tokens

DONE = b"data: [DONE]\n\n"

_FIELD = {"text": "content", "refusal": "refusal", "thought": "reasoning_content"}
_FINISH = {"tools": "tool_calls", "refusal": "content_filter"}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "insufficient_quota",
    403: "permission_error",
    429: "rate_limit_error",
}
_ERROR_CODES = {"context_too_long": "context_length_exceeded"}
"""Frameworks look for these words."""


def error_body(problem: Problem) -> Json:
    kind = _ERROR_TYPES.get(problem.status, "invalid_request_error" if problem.status < 500 else "server_error")
    code = _ERROR_CODES.get(problem.code, problem.code)
    return {"error": {"message": problem.message, "type": kind, "param": None, "code": code}}


def wants_usage(request: Json) -> bool:
    return bool((request.get("stream_options") or {}).get("include_usage"))


def with_textual_results(messages: list[Json]) -> list[Json]:
    """A tool's message holds only text, so its images and files follow the results as the user's."""
    moved: list[Json] = []
    shown: list[Json] = []
    for message in messages:
        if message["role"] != "tool" and shown:
            moved, shown = [*moved, {"role": "user", "content": shown}], []
        if message["role"] == "tool" and isinstance(parts := message["content"], list):
            shown += [part for part in parts if part["type"] != "text"]
            text = plainest([part for part in parts if part["type"] == "text"])
            message = {**message, "content": text or "The result follows."}
        moved.append(message)
    return [*moved, {"role": "user", "content": shown}] if shown else moved


class ChatWriter(Writer):
    id_prefix = "chatcmpl-"
    seals = False

    def started(self) -> None:
        self._delta({"role": "assistant", "content": ""})

    def opened(self, block: Block) -> None:
        if block.call:
            self._delta({"tool_calls": [{"index": len(self._called) - 1, **_call(block)}]})

    def grew(self, block: Block, text: str) -> None:
        if block.call:
            self._delta({"tool_calls": [{"index": len(self._called) - 1, "function": {"arguments": text}}]})
        else:
            self._delta({_FIELD[block.kind]: text})

    def closed(self, block: Block) -> None:
        """This format has no event for it."""

    def ended(self) -> None:
        if kept := self._kept():
            self._delta(kept)
        self._delta({}, self._finish_reason())
        if wants_usage(self.request):
            self.emit(self._head("chat.completion.chunk") | {"choices": [], "usage": self._usage()})
        self._out.append(DONE)

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None if self.blocks else "", "refusal": None}
        for block in self.blocks:
            if block.call:
                message.setdefault("tool_calls", []).append(_call(block))
            elif block.texts:
                message[_FIELD[block.kind]] = (message.get(_FIELD[block.kind]) or "") + block.text
        choice = {"index": 0, "message": message | self._kept(), "finish_reason": self._finish_reason()}
        return self._head("chat.completion") | {"choices": [choice | {"logprobs": None}], "usage": self._usage()}

    def broken(self, problem: Problem) -> bytes:
        return sse(error_body(problem))

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _delta(self, delta: Json, finish_reason: str | None = None) -> None:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        self.emit(self._head("chat.completion.chunk") | {"choices": [choice]})

    def _kept(self) -> Json:
        """OpenAI's client gathers a stream's lists by `index`."""
        return {
            name: [{**entry, "index": index} for index, entry in enumerate(value)] if isinstance(value, list) else value
            for name, value in self.decoder.reasoning().items()
            if name != "reasoning_content"
        }

    def _finish_reason(self) -> str:
        explained = self.finish == "refusal" and any(block.kind == "refusal" for block in self.blocks)
        return "stop" if explained else _FINISH.get(self.finish, self.finish)

    def _usage(self) -> Json:
        tokens = self.tokens
        return {
            "prompt_tokens": tokens.input,
            "completion_tokens": tokens.output,
            "total_tokens": tokens.input + tokens.output,
            "prompt_tokens_details": input_details(tokens),
            "completion_tokens_details": {"reasoning_tokens": self.decoder.reasoning_tokens},
        }


def input_details(tokens: Tokens) -> Json:
    return {"cached_tokens": tokens.cached, "cache_write_tokens": tokens.cache_write + tokens.cache_write_1h}


def _call(block: Block) -> Json:
    assert block.call
    call = tool_call(block.call_id, block.call.name, block.text)
    return call | {"extra_content": block.call.extra_content} if block.call.extra_content else call
