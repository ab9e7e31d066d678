"""Every use of OpenTelemetry's conventions for generative AI. They are not stable yet, so they stay in one place."""

from collections.abc import Mapping
from typing import Any

from surerun_kernel.telemetry import Attributes

_VERSIONS: Attributes = {"surerun.semconv_version": "1.37.0", "surerun.mapping_version": 1}


def describe(kind: str, payload: Mapping[str, Any]) -> tuple[str, Attributes]:
    """A span's name and conventional attributes. Tokens are on model spans alone, so a backend's sum is right."""
    attributes: Attributes
    if kind == "run":
        operation, subject = "invoke_agent", payload["app"]
        attributes = {"gen_ai.provider.name": "surerun", "gen_ai.agent.name": subject}
    elif kind == "model":
        operation, subject = "chat", payload["name"]
        attributes = {
            "gen_ai.provider.name": "surerun",
            "gen_ai.request.model": subject,
            "gen_ai.usage.input_tokens": payload["input_tokens"],
            "gen_ai.usage.output_tokens": payload["output_tokens"],
        }
    elif kind == "tool":
        operation, subject = "execute_tool", payload["name"]
        attributes = {"gen_ai.tool.name": subject} if subject else {}
    else:
        return kind, _VERSIONS
    return f"{operation} {subject}".rstrip(), {"gen_ai.operation.name": operation, **attributes, **_VERSIONS}
