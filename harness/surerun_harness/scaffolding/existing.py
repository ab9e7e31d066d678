"""A world and a first scenario for an app that exists. They are a start, made from its tools' names and schemas."""

import keyword
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson
import yaml

from surerun.jsonform import nearest
from surerun_control.releasing import manifest_of
from surerun_harness.loading import load_catalog
from surerun_harness.scaffolding import SCHEMA_FOLDER
from surerun_kernel.definitions.apps import App
from surerun_kernel.definitions.tools import ToolSpec
from surerun_kernel.errors import Invalid

_VERBS = r"^(get|list|find|search|fetch|read|check|look_?up|create|add|open|issue|send|post|make)_(?=[a-z])"
_SAMPLES: dict[str, Any] = {"boolean": True, "integer": 1, "null": None, "number": 1, "string": "example"}
_FORMATS = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T12:00:00Z",
    "email": "ana@example.com",
    "uri": "https://example.com",
    "uuid": "00000000-0000-4000-8000-000000000001",
}
_DEEPEST = 8
_WORLD = '''"""The simulated tools. Reads look records up and writes add one: make them act as the real tools do."""
'''


def suite_for(sources: Sequence[Path], app_name: str | None, folder: Path) -> dict[str, str]:
    """The texts of the files, by name, for `folder`."""
    catalog = load_catalog(sources)
    names = catalog.names("App")
    if app_name not in names and (app_name or len(names) != 1):
        remedy = f"Pass --app with one of: {', '.join(names)}." if names else "Add one, with `kind: App`."
        raise Invalid(f"These files do not define the one app to test.{nearest(app_name or '', names)} {remedy}")
    app = catalog.get("App", app_name or names[0])
    assert isinstance(app, App)
    manifest, defined = manifest_of(catalog, app), catalog.names("Tool")
    tools = [spec for name, spec in (manifest.tools | manifest.support).items() if name in defined]
    homes = _collections(tools)
    called = _first_calls([spec for spec in tools if spec.name in app.tools])
    records = {homes[spec.name]: [_sample(spec.offered)] if spec.effect == "read" else [] for spec in tools}
    suite = {
        "app": [os.path.relpath(source.resolve(), folder.resolve()) for source in sources],
        **({"app_name": app.name} if len(names) > 1 else {}),
        "world": "world.py",
        "collections": records,
        "scripts": {"first": _script(app, called)},
        "scenarios": [_scenario(app, called, homes)],
    }
    text = yaml.safe_dump(suite, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    return {
        "world.py": "\n\n".join([_WORLD, *(_function(spec, homes[spec.name]) for spec in tools)]),
        "suite.yaml": f"# yaml-language-server: $schema={SCHEMA_FOLDER}/suite.json\n{text}",
    }


def _collections(tools: list[ToolSpec]) -> dict[str, str]:
    """One for each tool: `orders` for `get_order`, or else such as `notify_calls`."""
    homes: dict[str, str] = {}
    for spec in tools:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", spec.name).lower()[:50]
        noun = re.sub(_VERBS, "", words)
        plural = noun if noun.endswith("s") else re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"
        choices = [plural] * (noun != words) + [f"{words}_calls", f"calls_{len(homes) + 1}"]
        homes[spec.name] = next(c for c in choices if _is_name(c) and c[0] != "_" and c not in homes.values())
    return homes


def _function(spec: ToolSpec, collection: str) -> str:
    properties: Any = spec.parameters.get("properties") or {}
    listed: Any = spec.parameters.get("required") or ()
    if all(map(_is_name, properties)):
        required = [name for name in properties if name in listed]
        signature = ["world", *required, *(f"{name}=None" for name in properties if name not in listed)]
        asked = [name for name in required if name in spec.offered["properties"]]
        passed = ", ".join(f"{name}={name}" for name in (asked if spec.effect == "read" else properties))
    else:
        signature, passed = ["world", "/", "**arguments"], "**arguments"
    name = spec.name.replace("-", "_")
    own = name if _is_name(name) else f"tool_{name}"
    summary = spec.description.strip().partition("\n")[0][:110]
    lines = [f"def {own}({', '.join(signature)}):"]
    if summary:
        lines.append(
            f'    """{summary}"""' if summary.isprintable() and not {*summary} & {*'"\\'} else f"    {summary!r}"
        )
    lines.append(f"    return world.{collection}.{'get' if spec.effect == 'read' else 'add'}({passed})")
    if own != name:
        lines.append(f'\n\nglobals()["{name}"] = {own}')
    return "\n".join(lines) + "\n"


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text) and text not in ("world", "globals")


def _first_calls(tools: list[ToolSpec]) -> list[ToolSpec]:
    """A read and a write that made-up arguments will get through. A policy needs records that mean something."""
    plain = [t for t in tools if not (t.policies or t.reads or t.bind) and t.validator.is_valid(_sample(t.offered))]
    firsts = (next((spec for spec in plain if spec.effect == effect), None) for effect in ("read", "write"))
    return [spec for spec in firsts if spec]


def _script(app: App, called: list[ToolSpec]) -> list[dict[str, Any]]:
    steps: list[Any] = [{"tool_call": {"name": spec.name, "arguments": _sample(spec.offered)}} for spec in called]
    steps.append({"final_answer": _answer(app)})
    whens: list[Any] = [{"last_tool": None}, *({"last_tool": spec.name, "last_status": "ok"} for spec in called)]
    return [{"when": when, "then": then} for when, then in zip(whens, steps, strict=True)]


def _answer(app: App) -> Any:
    if app.output_schema is None:
        return "It is done."
    answer = _sample(app.output_schema)
    return answer if isinstance(answer, dict) else orjson.dumps(answer).decode()


def _scenario(app: App, called: list[ToolSpec], homes: dict[str, str]) -> dict[str, Any]:
    expectations: dict[str, Any] = {"allowed_tool_requests": [spec.name for spec in called]}
    writes = [homes[spec.name] for spec in called if spec.effect == "write"]
    if writes:
        expectations["acceptable_outcomes"] = [{"all_of": [{"kind": "count", "collection": writes[0], "expected": 1}]}]
    approved = [spec.name for spec in called if spec.approval == "required"] + [""] * (app.approval == "required")
    trusted: dict[str, Any] = {"approvals": [{"tool": name} for name in approved]} if approved else {}
    if scopes := [spec.scope for spec in called if spec.scope]:
        trusted["principal"] = {"scopes": scopes}
    message = _sample(app.input_schema) if app.input_schema else "Write here what a user asks."
    return {
        "id": "first",
        "stimulus": {"message": message} if isinstance(message, dict) else message,
        **({"trusted_environment": trusted} if trusted else {}),
        "expectations": expectations,
    }


def _sample(schema: Any, root: Any = None, depth: int = 0) -> Any:
    """A value that is likely to fit, with only what is required."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return "example"
    root = root or schema
    if choices := [schema["const"]] if "const" in schema else schema.get("examples") or schema.get("enum"):
        return choices[0]
    if reference := schema.get("$ref"):
        return _sample(root.get("$defs", {}).get(reference.removeprefix("#/$defs/")), root, depth + 1)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _sample(options[0], root, depth + 1)
    kind = schema.get("type", "object" if not depth or "properties" in schema else "string")
    if (kind := kind[0] if isinstance(kind, list) else kind) == "object":
        parts = schema.get("properties", {})
        return {name: _sample(parts.get(name), root, depth + 1) for name in schema.get("required", ())}
    if kind == "array":
        return [_sample(schema.get("items"), root, depth + 1)] if schema.get("minItems") else []
    return _FORMATS.get(schema.get("format", "")) or schema.get("minimum") or _SAMPLES[kind]
