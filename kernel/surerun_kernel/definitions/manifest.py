"""A release's manifest, and the changing facts about a tenant that stay outside it."""

import hashlib
from functools import cached_property

import orjson
from pydantic import Field

from surerun_kernel.definitions.kinds import App, Budget, Model, ModelSpec, Tool, ToolSpec
from surerun_kernel.definitions.values import Strict


class Manifest(Strict):
    app: App
    model: ModelSpec
    tools: dict[str, ToolSpec]

    def encode(self) -> bytes:
        """Keys stay in the author's order, because the order of a schema's properties sways a model."""
        return orjson.dumps(self.model_dump(mode="json", exclude_none=True))

    @cached_property
    def release(self) -> str:
        """Fields at their defaults are left out, so a new optional field does not change the id of every release."""
        content = orjson.dumps(self.model_dump(mode="json", exclude_defaults=True))
        return f"rel_{hashlib.sha256(content).hexdigest()[:24]}"


class ModelBinding(Strict):
    definition: Model
    credential: str | None = None


class ToolBinding(Strict):
    definition: Tool
    credential: str | None = None


def binding_name(spec: ModelSpec | ToolSpec) -> str:
    """A model's address and price belong to its model id: an old release must not be billed at a new model's price."""
    return f"{spec.name}/{spec.provider}/{spec.model}" if isinstance(spec, ModelSpec) else spec.name


class TenantView(Strict):
    """What the other services must respect now."""

    models: dict[str, ModelBinding] = Field(default_factory=dict)
    tools: dict[str, ToolBinding] = Field(default_factory=dict)
    budgets: tuple[Budget, ...] = ()
    revoked_keys: frozenset[str] = frozenset()
