"""Definitions for `apply`, written in a line."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import yaml

from surerun_harness.scripted.endpoint import Endpoint
from surerun_harness.scripted.model import ScriptedModel
from surerun_harness.scripted.tool import ScriptedTool

Document = Mapping[str, Any] | Endpoint[Any]


def app(
    model: ScriptedModel, *tools: ScriptedTool, name: str = "app", prompt: str = "Help.", **limits: Any
) -> dict[str, Any]:
    names = [tool.name for tool in tools]
    return {"kind": "App", "name": name, "model": model.name, "prompt": prompt, "tools": names, "limits": limits}


def budget(limit_usd: Decimal | str, *, name: str = "budget", **fields: Any) -> dict[str, Any]:
    return {"kind": "Budget", "name": name, "limit_usd": str(limit_usd), "period": "total", **fields}


def definitions(*documents: Document) -> str:
    """YAML."""
    plain = [document.definition if isinstance(document, Endpoint) else dict(document) for document in documents]
    return yaml.safe_dump_all(plain, sort_keys=False)
