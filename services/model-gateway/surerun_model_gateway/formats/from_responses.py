"""Reads a request of OpenAI's Responses API as a chat request. The gateway stores no responses and hosts no tools."""

from itertools import groupby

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

_SAME = (
    *("stream", "temperature", "top_p", "user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
_MAPPED = {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"}
_KNOWN = {*_SAME, *_MAPPED, "metadata", "stream_options"}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "store": (False,),
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "include": (["reasoning.encrypted_content"],),
}
_STORED = ("previous_response_id", "conversation", "prompt", "store", "background")


def from_responses(request: Json) -> Json:
    if stored := next((name for name in _STORED if request.get(name)), None):
        raise Untranslatable(f"`{stored}`, since the gateway stores no responses; send the whole history as `input`")
    refuse_others(request, _KNOWN, _NEUTRAL)
    chat = given(request, *_SAME) | _text(request.get("text") or {})
    items = [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    for by_the_model, run in groupby(items, _is_output):
        together = list(run)
        messages += [_assistant(together)] if by_the_model else map(_message, together)
    chat["messages"] = messages
    if request.get("tools"):
        chat |= {"tools": [_tool(tool) for tool in request["tools"]]} | given(request, "parallel_tool_calls")
        if choice := request.get("tool_choice"):
            chat["tool_choice"] = choice if isinstance(choice, str) else _tool(choice)
    wanted = request.get("reasoning") or {}
    refuse_others(wanted, ("effort", "summary", "generate_summary"), {"context": ("auto",), "mode": ("standard",)})
    return chat | {"reasoning_effort": wanted["effort"]} if wanted.get("effort") else chat


def _text(config: Json) -> Json:
    refuse_others(config, ("format", "verbosity"), {})
    chat, wanted = given(config, "verbosity"), config.get("format") or {"type": "text"}
    if wanted["type"] == "json_schema":
        described = given(wanted, "name", "description", "schema", "strict")
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    elif wanted["type"] != "text":
        chat["response_format"] = wanted
    return chat


def _is_output(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _assistant(items: list[Json]) -> Json:
    parts = [_part(part) for item in items if "role" in item for part in parts_of(item["content"], "output_text")]
    message: Json = {"role": "assistant", "content": "".join(part["text"] for part in parts)}
    if calls := [item for item in items if item.get("type") == "function_call"]:
        message["content"] = message["content"] or None
        message["tool_calls"] = [tool_call(call["call_id"], call["name"], call["arguments"]) for call in calls]
    for item in items:
        reasoning.unseal(item.get("encrypted_content"), message)
    return message


def _message(item: Json) -> Json:
    match kind := item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            # Few servers other than OpenAI's know the role `developer`.
            role = "system" if item["role"] == "developer" else item["role"]
            return {"role": role, "content": _content(item["content"])}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])}
    raise Untranslatable(f"an item of the type {named(kind)}")


def _content(content: object) -> str | list[Json]:
    return plainest([_part(part) for part in parts_of(content, "input_text")])


def _part(part: Json) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url} | given(part, "detail")}
        case {"type": "input_file", "file_data": str()}:
            return {"type": "file", "file": given(part, "filename", "file_data")}
        case {"type": "input_image" | "input_file"}:
            raise Untranslatable("a stored or linked file; send the data itself")
    raise Untranslatable(f"content of the type {named(part['type'])}")


def _tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise Untranslatable(f"a tool of the type {named(tool['type'])}, since the gateway hosts none; use `function`")
    fields = ("name", "description", "parameters", "strict")
    refuse_others(tool, ("type", *fields), {"defer_loading": (False,), "allowed_callers": (["direct"],)})
    return {"type": "function", "function": given(tool, *fields)}
