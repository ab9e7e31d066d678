"""What a request in a provider's own format asks for, as far as its cost goes."""

from collections.abc import Iterator

import orjson

from surerun_model_gateway.calls import Demand
from surerun_model_gateway.formats.fields import Json, named

_BILLED_APART = frozenset(
    {"audio", "container", "mcp_servers", "plugins", "prediction", "search_parameters", "web_search_options"}
    | {"best_of", "n_cmpl", "n_predict", "max_new_tokens"}  # these override `n` or the output limit on some servers
)
_USUAL_PRICE = {
    "service_tier": ("auto", "default", "flex", "on_demand", "standard_only"),
    "speed": ("standard",),
    "inference_geo": ("global",),
}
_RUN_BY_THE_CLIENT = ("function", "custom", "bash_", "computer_", "memory_", "text_editor_")
_TEXTUAL = frozenset({"text", "refusal", "thinking", "redacted_thinking", "tool_use", "tool_result"})
_BUILT_IN_TOOL_TOKENS = 4096
"""Such a tool is only named in the request, and Anthropic adds its description."""


def demand_of(fields: Json, output_limit: int | None) -> Demand:
    sent = orjson.dumps(fields)
    size, writes_cache = len(sent), b'"cache_control"' in sent
    images, opaque = 0, ""
    for part in parts_in(fields["messages"]):
        if (kind := part.get("type")) in ("image", "image_url"):
            images, size = images + 1, size - len(inline_image(part))
        elif kind not in _TEXTUAL and not (kind == "document" and part["source"]["type"] == "text"):
            opaque = f"content of the type {named(kind)}"
    unbounded = unbounded_parameter(fields)
    if tools := fields.get("tools"):
        kinds = [tool.get("type") or "custom" for tool in tools]
        size += _BUILT_IN_TOOL_TOKENS * sum(kind not in ("function", "custom") for kind in kinds)
        if hosted := [kind for kind in kinds if not kind.startswith(_RUN_BY_THE_CLIENT)]:
            unbounded = f"the tool {named(hosted[0])}"
    return Demand(max(size, 0), output_limit, fields.get("n") or 1, images, opaque, writes_cache, unbounded)


def unbounded_parameter(fields: Json) -> str:
    """Names a parameter, of a request or of a Model, under which a call may cost more than its tokens do."""
    for name in fields.keys() & _BILLED_APART:
        if fields[name] not in (None, []):
            return f"`{name}`"
    for name in fields.keys() & _USUAL_PRICE:
        if fields[name] not in (None, *_USUAL_PRICE[name]):
            return f"this `{name}`"
    return ""


def parts_in(holders: list[Json]) -> Iterator[Json]:
    """The parts of messages, with those inside tools' results."""
    for holder in holders:
        if isinstance(parts := holder.get("content"), list):
            yield from parts
            yield from parts_in(parts)


def inline_image(part: Json) -> str:
    """Empty for an image that is given by address."""
    if part["type"] == "image":
        return str(part["source"].get("data", ""))
    url = str(image["url"] if isinstance(image := part["image_url"], dict) else image)
    return url if url.startswith("data:") else ""
