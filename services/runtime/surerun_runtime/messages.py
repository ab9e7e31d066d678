"""The chat messages that a run's history is made of, kept as encoded JSON from hop to hop."""

import re
from typing import Any, NamedTuple

import orjson

from surerun import jsonform

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class RequestedCall(NamedTuple):
    id: str
    name: str
    arguments: str


class Turn(NamedTuple):
    text: str
    calls: list[RequestedCall]
    message: bytes
    """Fit to send back to a provider."""


def said(role: str, text: str) -> bytes:
    return orjson.dumps({"role": role, "content": text})


def tool_result(call_id: str, result: bytes, error: str) -> bytes:
    """What follows a colon in the code, such as the name of a policy's rule, is not the model's to know."""
    text = f"Error ({error.partition(':')[0]}): {result.decode()}" if error else result.decode()
    return orjson.dumps({"role": "tool", "tool_call_id": call_id, "content": text})


def read_turn(raw: bytes, step: int) -> Turn:
    """Reads what the model answered at `step`.

    Providers refuse a history with a malformed call in it, so one bad call would fail every later request. The log
    keeps what the model wrote, and the history gets a valid substitute.
    """
    message = orjson.loads(raw)
    calls: list[RequestedCall] = []
    ids: set[str] = set()
    mended = False
    for position, call in enumerate(message.get("tool_calls") or ()):
        function = call["function"]
        name, arguments = function["name"], function["arguments"]
        if not call["id"] or call["id"] in ids:
            call["id"], mended = f"call{step + 1 + position:05}", True
        if not 0 < len(name) <= 64 or _NOT_IN_A_NAME.search(name):
            function["name"], mended = _NOT_IN_A_NAME.sub("_", name[:64]) or "unnamed", True
        if not isinstance(_parsed(arguments), dict):
            function["arguments"], mended = "{}", True
        ids.add(call["id"])
        calls.append(RequestedCall(call["id"], name, arguments))
    if not calls and message.get("content") is None:
        message["content"], mended = "", True
    return Turn(message.get("content") or "", calls, orjson.dumps(message) if mended else raw)


def same_arguments(one: str, other: str) -> bool:
    return one == other or (_parsed(one) is not None and _parsed(one) == _parsed(other))


def _parsed(text: str) -> Any:
    try:
        return jsonform.parse(text)
    except ValueError:
        return None
