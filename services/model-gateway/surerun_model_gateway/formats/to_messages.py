"""Turns a chat request into a request of Anthropic's Messages API."""

import re

from surerun_model_gateway.formats.fields import (
    Json,
    Untranslatable,
    given,
    named,
    parts_of,
    refuse_others,
    tool_input,
)

_SAME = ("stream", "temperature", "top_p", "top_k", "thinking", "cache_control")
_MAPPED = {"messages", "tools", "tool_choice", "parallel_tool_calls", "stop", "response_format", "reasoning_effort"}
_HINTS = {"metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"}
_KNOWN = {*_SAME, *_MAPPED, *_HINTS, "user", "safety_identifier"}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
}
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9_-]")


def to_messages(chat: Json) -> Json:
    refuse_others(chat, _KNOWN, _NEUTRAL)
    request = given(chat, *_SAME) | _Conversation().read(chat["messages"])
    if chat.get("tools"):
        request["tools"] = [_tool(tool) for tool in chat["tools"]]
        if choice := _tool_choice(chat):
            request["tool_choice"] = choice
    if stop := chat.get("stop"):
        request["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := chat.get("safety_identifier") or chat.get("user"):
        request["metadata"] = {"user_id": user}
    config = _output_format(chat.get("response_format") or {"type": "text"})
    if effort := chat.get("reasoning_effort"):
        request.setdefault("thinking", {"type": "disabled" if effort == "none" else "adaptive"})
        if effort != "none":
            config["effort"] = "low" if effort == "minimal" else effort
    return request | {"output_config": config} if config else request


class _Conversation:
    def __init__(self) -> None:
        self._ids: dict[str, str] = {}
        self._used: set[str] = set()

    def read(self, messages: list[Json]) -> Json:
        system: list[Json] = []
        turns: list[Json] = []
        for message in messages:
            match role := message["role"]:
                case "system" | "developer":
                    system += _blocks(message.get("content"))
                    continue
                case "user":
                    blocks = _blocks(message.get("content"))
                case "assistant":
                    blocks = self._assistant(message)
                case "tool":
                    role, blocks = "user", [self._result(message)]
                case _:
                    raise Untranslatable(f"a message with the role {named(role)}")
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks:
                turns.append({"role": role, "content": blocks})
        return {"system": system, "messages": turns} if system else {"messages": turns}

    def _assistant(self, message: Json) -> list[Json]:
        if message.get("function_call") or message.get("audio"):
            raise Untranslatable("a message's `function_call` or `audio`")
        content = message.get("content") or message.get("refusal")
        calls = [self._use(call) for call in message.get("tool_calls") or ()]
        if not message.get("thinking_blocks"):
            return _blocks(content) + calls
        text = "".join(part.get("text", "") for part in parts_of(content))
        blocks: list[Json] = []
        said = called = 0
        for thought in message["thinking_blocks"]:
            characters, count = thought.get("after") or (said, called)
            blocks += _blocks(text[said:characters]) + calls[called:count]
            blocks.append(given(thought, "type", "thinking", "signature", "data"))
            said, called = max(said, characters), max(called, count)
        return blocks + _blocks(text[said:]) + calls[called:]

    def _use(self, call: Json) -> Json:
        """Other providers' ids may hold characters that Anthropic refuses, and may recur from turn to turn."""
        if call.get("type", "function") != "function":
            raise Untranslatable(f"a tool call of the type {named(call['type'])}")
        call_id = _NOT_IN_AN_ID.sub("_", call["id"])
        if not call_id or call_id in self._used:
            call_id = f"{call_id}_{len(self._used)}"
        self._used.add(call_id)
        self._ids[call["id"]] = call_id
        function = call["function"]
        return {"type": "tool_use", "id": call_id, "name": function["name"], "input": tool_input(function["arguments"])}

    def _result(self, message: Json) -> Json:
        call_id = message["tool_call_id"]
        result = {"type": "tool_result", "tool_use_id": self._ids.get(call_id, call_id)}
        return result | {"content": blocks} if (blocks := _blocks(message.get("content"))) else result


def _blocks(content: object) -> list[Json]:
    """Anthropic refuses text that is blank."""
    blocks = (_block(part) | given(part, "cache_control") for part in parts_of(content))
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _block(part: Json) -> Json:
    match kind := part["type"]:
        case "text" | "refusal":
            return {"type": "text", "text": part[kind]}
        case "image_url":
            return {"type": "image", "source": _source(part["image_url"]["url"])}
        case "file" if "file_data" in part["file"]:
            return {"type": "document", "source": _source(part["file"]["file_data"])}
        case "file":
            raise Untranslatable("a stored file; send `file_data`")
    raise Untranslatable(f"content of the type {named(kind)}")


def _source(url: str) -> Json:
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _tool(tool: Json) -> Json:
    if tool["type"] != "function":
        raise Untranslatable(f"a tool of the type {named(tool['type'])}")
    function = tool["function"]
    schema = {"type": "object", **(function.get("parameters") or {})}
    described = {"name": function["name"], "input_schema": schema} | given(function, "description")
    return described | given(tool, "cache_control") | ({"strict": True} if function.get("strict") else {})


def _tool_choice(chat: Json) -> Json:
    choice: Json
    match chat.get("tool_choice"):
        case None:
            choice = {}
        case str(word) if word in _CHOICES:
            choice = {"type": _CHOICES[word]}
        case {"type": "function", "function": {"name": name}}:
            choice = {"type": "tool", "name": name}
        case _:
            raise Untranslatable("this `tool_choice`")
    if chat.get("parallel_tool_calls") is False and choice.get("type") != "none":
        return {"type": "auto", **choice, "disable_parallel_tool_use": True}
    return choice


def _output_format(wanted: Json) -> Json:
    if wanted["type"] == "text":
        return {}
    if wanted["type"] != "json_schema":
        raise Untranslatable(f"the response format {named(wanted['type'])}; use `json_schema`")
    described = wanted["json_schema"]
    return {"format": {"type": "json_schema", "schema": given(described, "description") | described["schema"]}}
