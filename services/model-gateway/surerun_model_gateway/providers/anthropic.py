"""Anthropic's Messages API."""

from dataclasses import dataclass, replace
from typing import Any

import orjson
from yarl import URL

from surerun_model_gateway.formats import reasoning
from surerun_model_gateway.formats.to_messages import to_messages
from surerun_model_gateway.providers.abstract import Prompt
from surerun_model_gateway.providers.anthropic_wire import MessagesDecoder
from surerun_model_gateway.providers.openai_wire import Decoder
from surerun_model_gateway.providers.remote import Relayed, Remote

DEFAULT_MAX_TOKENS = 8192
"""The API needs a limit, also where neither the client, the Model nor a budget gives one."""


@dataclass(frozen=True, slots=True)
class _Messages:
    thinks_adaptively: bool = True
    returns_thinking: bool = True

    def body(self, prompt: Prompt) -> bytes:
        fields = dict(prompt.fields) if isinstance(prompt, Relayed) else _of_a_run(prompt)
        limit = prompt.max_output_tokens or prompt.spec.max_output_tokens or DEFAULT_MAX_TOKENS
        fields["messages"] = reasoning.for_anthropic(fields["messages"], keep=self.returns_thinking)
        if not self.thinks_adaptively and _chosen_here(prompt) and fields.get("thinking") == {"type": "adaptive"}:
            config = dict(fields.pop("output_config", {}))
            fields["thinking"] = {"type": "enabled", "budget_tokens": reasoning.budget(config.pop("effort", ""), limit)}
            if config:
                fields["output_config"] = config
        return orjson.dumps({**fields, "model": prompt.spec.model, "max_tokens": limit})

    def adapted_to(self, refusal: bytes, prompt: Prompt) -> "_Messages | None":
        if not _chosen_here(prompt):
            return None
        # A signature covers all that came before it, which a cut history or a last turn without tools changes.
        if self.returns_thinking and b"signature" in refusal and b"thinking" in refusal:
            return replace(self, returns_thinking=False)
        if self.thinks_adaptively and b"adaptive" in refusal:
            return replace(self, thinks_adaptively=False)
        return None

    def lasting(self) -> "_Messages":
        return replace(self, returns_thinking=True)


def _chosen_here(prompt: Prompt) -> bool:
    """A client that speaks this format itself gets the provider's answer to what it asked."""
    return not isinstance(prompt, Relayed) or prompt.translated


def _of_a_run(prompt: Prompt) -> dict[str, Any]:
    chat = {"messages": orjson.loads(prompt.messages), "tools": orjson.loads(prompt.tools or b"[]")}
    fields = {**prompt.spec.parameters, **to_messages(chat), "stream": True}
    if "tools" not in fields:
        fields.pop("tool_choice", None)
    return fields


class Anthropic(Remote[_Messages]):
    def _path(self, prompt: Prompt) -> str:
        # Anthropic's clients take the address without the version, so people write it both ways.
        versioned = (prompt.binding.base_url or "").partition("?")[0].rstrip("/").endswith("/v1")
        return "/messages" if versioned else "/v1/messages"

    def _headers(self, api_key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})

    def _dialect(self, url: URL) -> _Messages:
        return _Messages()

    def _decoder(self, prompt: Prompt) -> Decoder:
        return MessagesDecoder()
