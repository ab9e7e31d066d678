"""A tool's answer as the model may see it."""

from collections.abc import Sequence
from typing import Any

from surerun import jsonform
from surerun_internal.v1.gateways_pb2 import InvokeResponse

_REDACTED = "[redacted]"


def present(response: InvokeResponse, redact: Sequence[str], note: str) -> InvokeResponse:
    if not (redact or note):
        return response
    shown = InvokeResponse.FromString(response.SerializeToString())
    if response.HasField("failure"):
        # An error may quote the backend's answer, in which no field can be found for sure.
        hidden = "The call did not succeed. Its details are withheld, because a policy redacts this tool's results."
        shown.failure.message = note + (hidden if redact else response.failure.message)
    else:
        shown.result = note + (_redacted(response.result, redact) if redact else response.result)
    return shown


def _redacted(result: str, paths: Sequence[str]) -> str:
    try:
        value = jsonform.parse(result)
    except ValueError:
        return "[The call succeeded. Its result is withheld: a policy redacts some of its fields, and it is not JSON.]"
    for path in paths:
        _redact(value, path.split("."))
    return jsonform.dumps(value)


def _redact(value: Any, path: list[str]) -> None:
    """A list stands for each of its items, and `*` for any key."""
    if isinstance(value, list):
        for item in value:
            _redact(item, path)
    elif isinstance(value, dict):
        for key in value.keys() if path[0] == "*" else value.keys() & {path[0]}:
            if len(path) == 1:
                value[key] = _REDACTED
            else:
                _redact(value[key], path[1:])
