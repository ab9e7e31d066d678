"""What stands where a model provider does."""

from collections.abc import Callable
from typing import Any, Protocol

import orjson

from surerun_harness.record import Mode
from surerun_harness.script import Script
from surerun_kernel.definitions.manifest import Manifest
from surerun_model_gateway.providers.abstract import Completion, Prompt, Tokens

_BYTES_PER_TOKEN = 4
_LEAST: dict[str, Any] = {"array": [], "boolean": False, "integer": 0, "null": None, "number": 0, "string": "Done."}


class Agent(Protocol):
    """A `Provider`, and the `Secrets` that its keys come from."""

    mode: Mode

    def describe(self, manifest: Manifest) -> tuple[str, str]:
        """Its name and version, for the record."""

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion: ...

    async def reveal(self, tenant: str, name: str) -> str: ...


class Scripted:
    mode: Mode = "A"

    def __init__(self, name: str, script: Script) -> None:
        self._name = name
        self._script = script

    def describe(self, manifest: Manifest) -> tuple[str, str]:
        return self._name, self._script.version

    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        message = orjson.dumps(self._script.answer(orjson.loads(prompt.messages), bool(prompt.tools)))
        read, written = len(prompt.messages) + len(prompt.tools), len(message)
        tokens = Tokens(read // _BYTES_PER_TOKEN, min(written // _BYTES_PER_TOKEN, prompt.max_output_tokens))
        return Completion(message, "stop", tokens)

    async def reveal(self, tenant: str, name: str) -> str:
        return ""


def do_nothing(manifest: Manifest) -> Scripted:
    """It claims to be done, in the least answer that the app's schema takes, so that only real checks can fail it."""
    schema = manifest.app.output_schema
    answer = "Done." if schema is None else orjson.dumps(_least(schema)).decode()
    return Scripted("do_nothing", Script.model_validate({"rules": [{"then": {"final_answer": answer}}]}))


def _least(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return None
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return "completed" if "completed" in choices else choices[0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _least(options[0])
    kind = schema.get("type", "object")
    if (kind := kind[0] if isinstance(kind, list) else kind) != "object":
        return schema.get("minimum", _LEAST[kind])
    return {name: _least(schema.get("properties", {}).get(name)) for name in schema.get("required", ())}
