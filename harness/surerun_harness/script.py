"""A scripted model: rules, of which the first that matches says what the model does next.

    - when: {last_tool: null}
      then: {tool_call: {name: get_order, arguments: {order_id: o1}}}
    - when: {last_tool: get_order, result.status: paid}
      then: {final_answer: "Order {{result.id}} is paid."}

A script sees only what a model sees, and keeps nothing between turns. `when` and `{{...}}` take dotted paths into:

| Path | Is |
|---|---|
| `last_tool`, `arguments`, `result` | of the latest call since the user spoke; `last_tool` is null before the first |
| `last_status` | `ok`, `timeout`, `error`, `malformed`, `invalid`, `denied`, `approval_denied` or `rejected` |
| `last_error` | the gateway's own code, such as `tool_timeout` |
| `results.TOOL`, `statuses.TOOL` | of the conversation's latest call of that tool |
| `calls.TOOL`, `call_count` | how many calls were made since the user spoke |
| `input`, `turn` | what the user said last, and how often they have spoken |
| `context` | the text of every message |
| `tools_offered` | false in the last turn before a limit |

A condition is a value, a list of which any will do, or one of `{not: ...}`, `{contains: ...}`, `{at_least: N}`,
`{below: N}` and `{exists: BOOL}`. A text that is one `{{path}}` and no more takes the value as it is.

A script shows what the platform does with a model's choices. It says nothing of what a real model would choose.
"""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Self

import orjson
from pydantic import Field, JsonValue, field_validator, model_validator

from surerun.jsonform import nearest
from surerun_harness.record import canonical, digest, parsed
from surerun_kernel.definitions.values import Strict
from surerun_runtime.context import is_note

Message = dict[str, Any]

_ROOTS = (
    *("last_tool", "arguments", "result", "last_status", "last_error", "results", "statuses"),
    *("calls", "call_count", "input", "turn", "context", "tools_offered"),
)
_STATUSES = {
    "": "ok",
    "tool_timeout": "timeout",
    "result_not_text": "malformed",
    "invalid_arguments": "invalid",
    "unknown_tool": "invalid",
    "authorization_denied": "denied",
    "authorization_unavailable": "denied",
    "approval_denied": "approval_denied",
    "approval_expired": "approval_denied",
    "approval_mismatch": "approval_denied",
    "stale_revision": "approval_denied",
    "tool_rejected": "rejected",
}
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "not": lambda value, wanted: not _holds(value, wanted),
    "contains": lambda value, wanted: wanted in (value if isinstance(value, list) else _text(value)),
    "at_least": lambda value, wanted: isinstance(value, int | float) and value >= wanted,
    "below": lambda value, wanted: isinstance(value, int | float) and value < wanted,
    "exists": lambda value, wanted: (value is not None) == wanted,
}
_PLACEHOLDER = re.compile(r"\{\{ *([\w.-]+) *\}\}")
_ERROR = re.compile(r"Error \((\w+)\): ")
_NOTE = re.compile(r"\A\[A person changed .*\]\n")


class FixtureMismatch(Exception):
    """The script or the world has no answer to what happened. The trial stops, and never falls through."""


class ToolCall(Strict):
    name: str
    arguments: dict[str, JsonValue] | str = Field(default_factory=dict)
    """Text is sent as it is, so it need not be JSON."""


class Then(Strict):
    tool_call: ToolCall | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    """Asked for together."""
    final_answer: str | dict[str, JsonValue] | None = None
    """A mapping, such as the response envelope, is answered as JSON."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if bool(self.tool_call) + bool(self.tool_calls) + (self.final_answer is not None) != 1:
            raise ValueError("give one of `tool_call`, `tool_calls` and `final_answer`")
        for path in _PLACEHOLDER.findall(self.model_dump_json()):
            _check_path(path)
        return self

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return (self.tool_call,) if self.tool_call else self.tool_calls


class Rule(Strict):
    when: dict[str, JsonValue] = Field(default_factory=dict)
    then: Then

    @field_validator("when")
    @classmethod
    def _can_hold(cls, when: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for path, wanted in when.items():
            _check_path(path)
            _check_condition(path, wanted)
        return when


class Script(Strict):
    rules: Annotated[tuple[Rule, ...], Field(min_length=1)]
    description: str = ""

    @cached_property
    def version(self) -> str:
        return digest(canonical(self.model_dump(exclude_defaults=True)))[:16]

    def answer(self, messages: list[Message], tools_offered: bool) -> Message:
        """The assistant's next message. Raises `FixtureMismatch`."""
        seen = _seen(messages, tools_offered)
        for rule in self.rules:
            if all(_holds(_at(seen, path), wanted) for path, wanted in rule.when.items()):
                return _message(rule.then, seen, len(messages))
        state = ", ".join(f"{key}: {_text(seen[key])[:200]}" for key in ("last_tool", "last_status", "result"))
        raise FixtureMismatch(f"No rule of the script matches {{{state}}}. Add one.")


def _check_path(path: str) -> None:
    if (root := path.partition(".")[0]) not in _ROOTS:
        raise ValueError(f"a script cannot see `{root}`.{nearest(root, _ROOTS) or ' It sees ' + ', '.join(_ROOTS)}")


def _check_condition(path: str, wanted: JsonValue) -> None:
    if isinstance(wanted, list):
        for option in wanted:
            _check_condition(path, option)
    elif isinstance(wanted, dict):
        for name, operand in wanted.items():
            if name not in _OPERATORS:
                raise ValueError(f"a condition is a value or one of {', '.join(_OPERATORS)}. For a field, use a path")
            if name == "not":
                _check_condition(path, operand)
            elif not isinstance(operand, {"contains": str, "exists": bool}.get(name, int | float)):
                raise ValueError("`contains` takes text, `exists` true or false, and `at_least` and `below` a number")
    elif path.startswith(("last_status", "statuses.")) and wanted not in (None, "error", *_STATUSES.values()):
        raise ValueError(f"a status is one of error, {', '.join(dict.fromkeys(_STATUSES.values()))}")


def _seen(messages: list[Message], tools_offered: bool) -> dict[str, Any]:
    fresh = dict.fromkeys(("last_tool", "arguments", "result", "last_status", "last_error")) | {"call_count": 0}
    seen: dict[str, Any] = {**fresh, "results": {}, "statuses": {}, "calls": {}, "input": None, "turn": 0}
    asked: dict[str, Message] = {}
    for message in messages:
        content = message.get("content") or ""
        if message["role"] == "tool":
            _note_result(seen, asked[message["tool_call_id"]], content)
        elif message["role"] == "assistant":
            asked = {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        elif message["role"] == "user" and not is_note(content):
            seen |= {**fresh, "calls": {}, "input": parsed(content), "turn": seen["turn"] + 1}
    context = "\n".join(message.get("content") or "" for message in messages)
    return seen | {"context": context, "tools_offered": tools_offered}


def _note_result(seen: dict[str, Any], function: Message, content: str) -> None:
    name, error = function["name"], _ERROR.match(content)
    status = _STATUSES.get(error[1] if error else "", "error")
    result = content[error.end() :] if error else parsed(_NOTE.sub("", content))
    seen.update(last_tool=name, arguments=parsed(function["arguments"]), result=result, last_status=status)
    seen.update(last_error=error and error[1], call_count=seen["call_count"] + 1)
    seen["results"][name], seen["statuses"][name] = result, status
    seen["calls"][name] = seen["calls"].get(name, 0) + 1


def _at(value: Any, path: str) -> Any:
    if path in value:
        return value[path]
    if path.startswith("calls."):
        return value["calls"].get(path.removeprefix("calls."), 0)
    for key in path.split("."):
        if isinstance(value, list) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _holds(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, list) and wanted:
        return any(_holds(value, option) for option in wanted)
    if isinstance(wanted, dict) and wanted:
        return all(_OPERATORS[name](value, operand) for name, operand in wanted.items())
    return bool(value == wanted) and isinstance(value, bool) == isinstance(wanted, bool)


def _message(then: Then, seen: dict[str, Any], position: int) -> Message:
    if then.final_answer is not None:
        return {"role": "assistant", "content": _text(_filled(then.final_answer, seen))}
    calls = [
        {
            "id": f"call_{position}_{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": _text(_filled(call.arguments, seen))},
        }
        for index, call in enumerate(then.calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _filled(template: Any, seen: dict[str, Any]) -> Any:
    def value(found: re.Match[str]) -> Any:
        if (there := _at(seen, found[1])) is None:
            raise FixtureMismatch(f"The script uses `{found[1]}`, which has no value after `{seen['last_tool']}`.")
        return there

    if isinstance(template, dict):
        return {key: _filled(part, seen) for key, part in template.items()}
    if isinstance(template, list):
        return [_filled(part, seen) for part in template]
    if not isinstance(template, str) or "{{" not in template:
        return template
    whole = _PLACEHOLDER.fullmatch(template)
    return value(whole) if whole else _PLACEHOLDER.sub(lambda found: _text(value(found)), template)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
