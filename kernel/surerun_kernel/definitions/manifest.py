"""A release's manifest, and the changing facts about a tenant that stay outside it."""

import hashlib
from functools import cached_property
from typing import Generic, TypeVar

import jsonschema_rs
import orjson
from pydantic import ConfigDict, Field

from surerun_kernel.definitions.apps import App, AppSpec
from surerun_kernel.definitions.kinds import Definition
from surerun_kernel.definitions.models import Budget, Model, ModelSpec, RateLimit
from surerun_kernel.definitions.policies import Policy
from surerun_kernel.definitions.tools import Tool, ToolSpec
from surerun_kernel.definitions.values import Strict
from surerun_kernel.json_schemas import compile_schema

Bound = TypeVar("Bound", bound=Definition)


class Manifest(Strict):
    app: AppSpec
    model: ModelSpec
    tools: dict[str, ToolSpec]
    """Those that the model may call."""
    support: dict[str, ToolSpec] = Field(default_factory=dict)
    """Those that its tools refer to, such as one that undoes a write. Listing a tool here does not offer it."""
    alternates: dict[str, ModelSpec] = Field(default_factory=dict)
    """The Models in the `weights` and `fallbacks` of `model`."""

    def encode(self) -> bytes:
        """Keys stay in the author's order, because the order of a schema's properties sways a model."""
        return orjson.dumps(self.model_dump(mode="json", exclude_none=True))

    @cached_property
    def release(self) -> str:
        """Fields at their defaults are left out, so a new optional field does not change the id of every release."""
        content = orjson.dumps(self.model_dump(mode="json", exclude_defaults=True))
        return f"rel_{hashlib.sha256(content).hexdigest()[:24]}"

    @cached_property
    def input_validator(self) -> jsonschema_rs.Validator | None:
        return None if self.app.input_schema is None else compile_schema(self.app.input_schema)

    @cached_property
    def output_validator(self) -> jsonschema_rs.Validator | None:
        return None if self.app.output_schema is None else compile_schema(self.app.output_schema)


class Binding(Strict, Generic[Bound]):
    """A definition as it stands now."""

    definition: Bound
    credentials: dict[str, str] = Field(default_factory=dict)
    """The id in its gateway's vault of each secret, by the name of its environment variable."""
    notifying_since: dict[str, int] = Field(default_factory=dict)
    """Of an app: for each status that its `notify` asks for, since when, in microseconds since 1970."""


def binding_name(spec: ModelSpec | Definition) -> str:
    """A model's address and price belong to its model id: an old release must not be billed at a new model's price."""
    return f"{spec.name}/{spec.provider}/{spec.model}" if isinstance(spec, ModelSpec) else spec.name


class TenantView(Strict):
    """What the other services must respect now. A field whose alias is a kind holds that kind's bindings."""

    model_config = ConfigDict(validate_by_name=True)

    models: dict[str, Binding[Model]] = Field(default_factory=dict, alias="Model")
    tools: dict[str, Binding[Tool]] = Field(default_factory=dict, alias="Tool")
    policies: dict[str, Binding[Policy]] = Field(default_factory=dict, alias="Policy")
    apps: dict[str, Binding[App]] = Field(default_factory=dict, alias="App")
    budgets: dict[str, Binding[Budget]] = Field(default_factory=dict, alias="Budget")
    rate_limits: dict[str, Binding[RateLimit]] = Field(default_factory=dict, alias="RateLimit")
    model_bindings: dict[str, str] = Field(default_factory=dict)
    """Where in `models` each Model that is defined now is, by its name."""
    revoked_keys: frozenset[str] = frozenset()
    max_concurrent_runs: int = 0
    """The operator's quota, or 0 for the runtime's default."""


SHARED_KINDS = tuple(field.alias for field in TenantView.model_fields.values() if field.alias)
PINNED_KINDS = ("Model", "Tool")
"""Their bindings outlive the definition, for the releases that still name it."""
