"""Reads a request of Anthropic's Messages API as a chat request."""

import orjson

from surerun_model_gateway.formats import reasoning
from surerun_model_gateway.formats.fields import (
    Json,
    Untranslatable,
    given,
    named,
    parts_of,
    plainest,
    refuse_others,
    tool_call,
)

_SAME = ("stream", "temperature", "top_p", "top_k")
_MAPPED = {"messages", "system", "tools", "tool_choice", "stop_sequences", "thinking", "output_config"}
_KNOWN = {*_SAME, *_MAPPED, "metadata", "cache_control"}
_TOOL_FIELDS = {"type", "name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def from_messages(request: Json) -> Json:
    refuse_others(request, _KNOWN, {"service_tier": ("auto", "standard_only"), "speed": ("standard",)})
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    chat = given(request, *_SAME) | _thinking(request)
    chat["messages"] = [each for message in system + request["messages"] for each in _messages(message)]
    if request.get("tools"):
        chat["tools"] = [_tool(tool) for tool in request["tools"]]
        if choice := request.get("tool_choice"):
            forced = choice["type"] == "tool" and {"type": "function", "function": {"name": choice["name"]}}
            chat["tool_choice"] = forced or _CHOICES[choice["type"]]
            if choice.get("disable_parallel_tool_use"):
                chat["parallel_tool_calls"] = False
    if request.get("stop_sequences"):
        chat["stop"] = request["stop_sequences"]
    config = request.get("output_config") or {}
    refuse_others(config, ("effort", "format"), {})
    if config.get("effort"):
        chat["reasoning_effort"] = config["effort"]
    if config.get("format"):
        described = {"name": "output", "schema": config["format"]["schema"], "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    return chat


def _thinking(request: Json) -> Json:
    """`adaptive` leaves the choice to the model, as saying nothing does."""
    thinking = request.get("thinking") or {}
    return (
        {"reasoning_effort": reasoning.effort(thinking["budget_tokens"])} if thinking.get("type") == "enabled" else {}
    )


def _messages(message: Json) -> list[Json]:
    blocks = parts_of(message["content"])
    if message["role"] == "assistant":
        return [_assistant(blocks)]
    results = [_result(block) for block in blocks if block["type"] == "tool_result"]
    parts = [_part(block) for block in blocks if block["type"] != "tool_result"]
    return [*results, {"role": message["role"], "content": plainest(parts)}] if parts or not results else results


def _assistant(blocks: list[Json]) -> Json:
    text, calls, seals = [], [], []
    for block in blocks:
        match kind := block["type"]:
            case "text":
                text.append(block["text"])
            case "tool_use":
                calls.append(tool_call(block["id"], block["name"], orjson.dumps(block["input"]).decode()))
            case "thinking" | "redacted_thinking":
                seals.append(block.get("signature") or block.get("data"))
            case _:
                raise Untranslatable(f"content of the type {named(kind)}")
    message: Json = {"role": "assistant", "content": "".join(text)}
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    for sealed in seals:
        reasoning.unseal(sealed, message)
    return message


def _result(block: Json) -> Json:
    parts = [_part(inner) for inner in parts_of(block.get("content"))]
    if block.get("is_error"):
        parts.insert(0, {"type": "text", "text": "The tool failed."})
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": plainest(parts)}


def _part(block: Json) -> Json:
    if isinstance(citations := block.get("citations"), dict) and citations.get("enabled"):
        raise Untranslatable("`citations`")
    match block:
        case {"type": "text"}:
            return {"type": "text", "text": block["text"]}
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"type": "base64"}}:
            return {"type": "image_url", "image_url": {"url": _data_url(block["source"])}}
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return {"type": "text", "text": "\n\n".join([*given(block, "title", "context").values(), text])}
        case {"type": "document", "source": {"type": "base64"}}:
            name = block.get("title") or "document.pdf"
            return {"type": "file", "file": {"filename": name, "file_data": _data_url(block["source"])}}
        case {"type": "image" | "document", "source": source}:
            raise Untranslatable(f"a source of the type {named(source['type'])}; send the data itself")
    raise Untranslatable(f"content of the type {named(block['type'])}")


def _data_url(source: Json) -> str:
    return f"data:{source['media_type']};base64,{source['data']}"


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise Untranslatable(f"a tool of the type {named(tool['type'])}; describe it with an `input_schema`")
    refuse_others(tool, _TOOL_FIELDS, {"defer_loading": (False,), "allowed_callers": (["direct"],)})
    function = {"name": tool["name"], "parameters": tool["input_schema"]} | given(tool, "description", "strict")
    return {"type": "function", "function": function}
