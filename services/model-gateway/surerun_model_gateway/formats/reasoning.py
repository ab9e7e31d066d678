"""Carries a model's reasoning to the next turn, and keeps it from providers that would refuse it.

In a chat message it rides in fields of its own. The other formats have one opaque string for it, so there the fields
are *sealed* into that string. A seal is an encoding, not a secret: it holds only what the provider said.
"""

import base64
from typing import Any

import orjson

from surerun_model_gateway.formats.fields import Json
from surerun_model_gateway.providers.sse import dump_json

FIELDS = ("reasoning_content", "reasoning_details", "extra_content", "thinking_blocks")
THINKING = ("thinking", "redacted_thinking")

_SEAL = "surerun:"
_BUDGETS = {"low": 1024, "medium": 4096, "high": 16384}


def seal(fields: Json) -> str:
    """`calls` holds the `extra_content` of each tool call."""
    return _SEAL + (base64.b64encode(dump_json(fields)).decode() if fields else "")


def unseal(sealed: str | None, message: Json) -> None:
    """Puts the fields back on the whole message. What the gateway did not seal, no provider behind it can read."""
    if not sealed or not sealed.startswith(_SEAL) or sealed == _SEAL:
        return
    try:
        fields = orjson.loads(base64.b64decode(sealed.removeprefix(_SEAL), validate=True))
    except ValueError:
        raise ValueError("a reasoning signature is damaged") from None
    message.update((name, fields[name]) for name in FIELDS if name in fields)
    for call, extra_content in zip(message.get("tool_calls", ()), fields.get("calls", ()), strict=False):
        if extra_content:
            call["extra_content"] = extra_content


def for_openai(messages: list[Json], *, keep: bool) -> list[Json]:
    """Anthropic's thinking never goes to another kind of server, and without `keep` no reasoning does."""
    return [_bare(message) if not keep or "thinking_blocks" in message else message for message in messages]


def _bare(message: Json) -> Json:
    bare = {name: value for name, value in message.items() if name not in FIELDS}
    if isinstance(calls := bare.get("tool_calls"), list):
        bare["tool_calls"] = [_bare(call) if isinstance(call, dict) else call for call in calls]
    return bare


def for_anthropic(messages: list[Json], *, keep: bool) -> list[Json]:
    """Anthropic refuses thinking that it has not signed. Without `keep`, its own goes too."""

    def stays(block: Any) -> bool:
        if not isinstance(block, dict) or block.get("type") not in THINKING:
            return True
        return keep and not str(block.get("signature") or block.get("data")).startswith(_SEAL)

    kept = []
    for message in messages:
        content = message.get("content")
        if message.get("role") != "assistant" or not isinstance(content, list) or all(map(stays, content)):
            kept.append(message)
        elif blocks := list(filter(stays, content)):
            kept.append({**message, "content": blocks})
    return kept


def budget(effort: str, max_tokens: int) -> int:
    """For a model that takes a thinking budget. It leaves half the output limit to the answer."""
    return max(min(_BUDGETS.get(effort, _BUDGETS["high"]), max_tokens // 2), _BUDGETS["low"])


def effort(budget_tokens: int) -> str:
    return next((name for name, tokens in _BUDGETS.items() if budget_tokens < 2 * tokens), "high")
