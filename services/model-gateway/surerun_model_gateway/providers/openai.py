"""Chat completions and embeddings from any OpenAI-compatible server."""

from dataclasses import dataclass, replace
from typing import Any

import orjson
from yarl import URL

from surerun_model_gateway.formats import reasoning
from surerun_model_gateway.providers.abstract import Prompt
from surerun_model_gateway.providers.openai_wire import Decoder, EmbeddingsDecoder
from surerun_model_gateway.providers.remote import Relayed, Remote

_OPENAI_HOSTS = (".api.openai.com", ".openai.azure.com", ".cognitiveservices.azure.com")


@dataclass(frozen=True, slots=True)
class _Chat:
    limit_field: str
    """Never both: OpenAI's reasoning models refuse `max_tokens`, and Ollama ignores `max_completion_tokens`."""
    asks_for_usage: bool = True
    returns_reasoning: bool = True

    def body(self, prompt: Prompt) -> bytes:
        if isinstance(prompt, Relayed):
            return orjson.dumps(self._relayed(prompt))
        spec, messages = prompt.spec, prompt.messages
        if not self.returns_reasoning or b'"thinking_blocks"' in messages:
            messages = orjson.dumps(reasoning.for_openai(orjson.loads(messages), keep=self.returns_reasoning))
        head = {**spec.parameters, "model": spec.model, "stream": True, self.limit_field: prompt.max_output_tokens}
        if self.asks_for_usage:
            head["stream_options"] = {"include_usage": True}
        if prompt.tools:
            return b'%b,"tools":%b,"messages":%b}' % (orjson.dumps(head)[:-1], prompt.tools, messages)
        if spec.parameters:
            # OpenAI refuses these in a turn without tools.
            head.pop("tool_choice", None)
            head.pop("parallel_tool_calls", None)
        return b'%b,"messages":%b}' % (orjson.dumps(head)[:-1], messages)

    def _relayed(self, prompt: Relayed) -> dict[str, Any]:
        # The gateway's fields come last: some servers match names in any case, and take the last.
        fields = {**prompt.fields, "model": prompt.spec.model}
        if prompt.embeds:
            return fields
        fields["messages"] = reasoning.for_openai(fields["messages"], keep=self.returns_reasoning)
        if prompt.max_output_tokens:
            fields[self.limit_field] = prompt.max_output_tokens
        if self.asks_for_usage and fields.get("stream"):
            fields["stream_options"] = {**fields.pop("stream_options", {}), "include_usage": True}
        return fields

    def adapted_to(self, refusal: bytes, prompt: Prompt) -> "_Chat | None":
        if self.limit_field == "max_tokens" and b"not supported" in refusal and b"max_completion_tokens" in refusal:
            return replace(self, limit_field="max_completion_tokens")
        clients_own = isinstance(prompt, Relayed) and "stream_options" in prompt.fields
        if self.asks_for_usage and b"stream_options" in refusal and not clients_own:
            return replace(self, asks_for_usage=False)
        if self.returns_reasoning and any(name.encode() in refusal for name in reasoning.FIELDS):
            return replace(self, returns_reasoning=False)
        return None

    def lasting(self) -> "_Chat":
        return replace(self, returns_reasoning=True)


class OpenAI(Remote[_Chat]):
    def _path(self, prompt: Prompt) -> str:
        return "/embeddings" if isinstance(prompt, Relayed) and prompt.embeds else "/chat/completions"

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def _dialect(self, url: URL) -> _Chat:
        return _Chat("max_completion_tokens" if f".{url.host}".endswith(_OPENAI_HOSTS) else "max_tokens")

    def _decoder(self, prompt: Prompt) -> Decoder:
        return EmbeddingsDecoder() if isinstance(prompt, Relayed) and prompt.embeds else Decoder()
