"""Reading a request so that nothing in it is dropped unnoticed."""

from collections.abc import Collection, Mapping
from typing import Any

from surerun_model_gateway.providers.sse import parse_json

Json = dict[str, Any]


class Untranslatable(ValueError):
    """The message names what the other format has no equivalent of, and perhaps what to use instead."""


def named(value: object) -> str:
    """A client's word, fit to quote."""
    return f"`{ascii(str(value)[:60])[1:-1]}`"


def given(request: Json, *names: str) -> Json:
    return {name: request[name] for name in names if request.get(name) is not None}


def refuse_others(request: Json, known: Collection[str], neutral: Mapping[str, tuple[object, ...]]) -> None:
    """Other fields pass only when they are empty or have a `neutral` value, with which they ask for nothing."""
    for name, value in request.items():
        if name not in known and value not in (None, [], {}, *neutral.get(name, ())):
            raise Untranslatable(named(name))


def parts_of(content: object, text_type: str = "text") -> list[Json]:
    if content is None or isinstance(content, str):
        return [{"type": text_type, "text": content}] if content else []
    if not isinstance(content, list):
        raise TypeError("`content` must be text or a list")
    return content


def plainest(parts: list[Json]) -> str | list[Json]:
    """Many servers take content only as a string."""
    return "\n\n".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_input(arguments: str) -> Json:
    """Anthropic's format has room only for an object, so anything else is wrapped in one."""
    try:
        value = parse_json((arguments or "{}").encode(errors="replace"))
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}
