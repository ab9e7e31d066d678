"""Answers in the format of OpenAI's Responses API. Its errors are those of chat completions."""

from surerun_model_gateway.formats import chat
from surerun_model_gateway.formats.fields import Json, given
from surerun_model_gateway.formats.writer import Block, Problem, Writer

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_TEXTS = {
    "text": ("output_text", "text"),
    "refusal": ("refusal", "refusal"),
    "thought": ("reasoning_summary_text", "text"),
    "call": ("function_call_arguments", "arguments"),
}
"""The name of a block's events, and the field that holds its whole text."""
_PARTS = {"text": "content_part", "refusal": "content_part", "thought": "reasoning_summary_part"}
_ID_PREFIXES = {"text": "msg", "refusal": "msg", "thought": "rs", "call": "fc"}


class ResponsesWriter(Writer):
    id_prefix = "resp_"
    _sequence = 0

    def started(self) -> None:
        self._event("response.created", response=self._response("in_progress"))
        self._event("response.in_progress", response=self._response("in_progress"))

    def opened(self, block: Block) -> None:
        self._event("response.output_item.added", output_index=block.position, item=self._item(block, "in_progress"))
        if not block.call:
            self._event(f"response.{_PARTS[block.kind]}.added", **self._place(block), part=_part(block))

    def grew(self, block: Block, text: str) -> None:
        self._event(f"response.{_TEXTS[block.kind][0]}.delta", **self._place(block), **_logprobs(block), delta=text)

    def closed(self, block: Block) -> None:
        name, field = _TEXTS[block.kind]
        whole = {field: block.text} | ({"name": block.call.name} if block.call else {})
        self._event(f"response.{name}.done", **self._place(block), **_logprobs(block), **whole)
        if not block.call:
            self._event(f"response.{_PARTS[block.kind]}.done", **self._place(block), part=_part(block))
        self._event("response.output_item.done", output_index=block.position, item=self._item(block, "completed"))

    def ended(self) -> None:
        response = self.whole()
        self._event(f"response.{response['status']}", response=response)

    def whole(self) -> Json:
        tokens = self.tokens
        usage = {
            "input_tokens": tokens.input,
            "input_tokens_details": chat.input_details(tokens),
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": self.decoder.reasoning_tokens},
            "total_tokens": tokens.input + tokens.output,
        }
        filtered = self.finish == "refusal" and not any(block.kind == "refusal" for block in self.blocks)
        if filtered or self.finish == "length":
            reason = "content_filter" if filtered else "max_output_tokens"
            return self._response("incomplete") | {"usage": usage, "incomplete_details": {"reason": reason}}
        return self._response("completed") | {"usage": usage}

    def broken(self, problem: Problem) -> bytes:
        """OpenAI's client raises on the nested `error`; others read the flat fields, or wait for `response.failed`."""
        body = chat.error_body(problem)
        self._event("error", code=body["error"]["code"], message=problem.message, param=None, **body)
        error = {"code": "rate_limit_exceeded" if problem.status == 429 else "server_error", "message": problem.message}
        self._event("response.failed", response=self._response("failed") | {"error": error})
        return self._flush()

    def _event(self, kind: str, **fields: object) -> None:
        self.emit({"type": kind, "sequence_number": self._sequence, **fields}, kind)
        self._sequence += 1

    def _response(self, status: str) -> Json:
        output = [self._item(block, "incomplete" if block is self._open else "completed") for block in self.blocks]
        return {
            **_ECHOED,
            **given(self.request, *_ECHOED),
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "store": False,
            "status": status,
            "output": output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}{block.position}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.position}
        return place if block.call else place | {"summary_index" if block.kind == "thought" else "content_index": 0}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.call:
            call = {"call_id": block.call_id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        parts = [_part(block)] if block.texts else []
        if block.kind == "thought":
            return {"type": "reasoning", "id": item["id"], "summary": parts, "encrypted_content": block.seal or None}
        return {"type": "message", **item, "role": "assistant", "content": parts}


def _part(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": block.text}
    return {"type": "summary_text", "text": block.text}


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
