"""Tools."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

import jsonschema_rs
from pydantic import Field, ValidationInfo, field_validator, model_validator

from surerun.jsonform import nearest
from surerun_kernel.definitions.declared import Declared, Reference, SecretUse
from surerun_kernel.definitions.endpoints import Endpoints, HeaderName
from surerun_kernel.definitions.policies import BIND_VARIABLES, READ_VARIABLES, UNDO_VARIABLES, cel
from surerun_kernel.definitions.values import Name, ObjectSchema, Strict, ToolName
from surerun_kernel.json_schemas import compile_schema

_OfCaller = Annotated[str, cel(BIND_VARIABLES)]
_CONTROLS = ("effect", "idempotent", "scope", "approval", "policies", "bind", "reads")


class Compensation(Strict):
    """How a committed write is undone when its run does not succeed."""

    tool: ToolName
    arguments: dict[str, Annotated[str, cel(UNDO_VARIABLES)]] | None = None
    """From the write's `args` and `result`. Without it, the write's own arguments are sent."""
    when: tuple[Literal["failed", "cancelled"], ...] = ("failed",)


class Bind(Strict):
    """What comes from the caller's identity, whatever the model says."""

    arguments: dict[str, _OfCaller] = Field({}, max_length=32)
    headers: dict[HeaderName, _OfCaller] = Field({}, max_length=32)


class Read(Strict):
    """A call that the gateway makes just before the policies decide, so that they see a record as it is now."""

    tool: ToolName
    arguments: dict[str, Annotated[str, cel(READ_VARIABLES)]] = Field({})


class ToolSpec(Strict):
    name: ToolName
    description: str = ""
    parameters: ObjectSchema = Field({"type": "object", "properties": {}})
    effect: Literal["read", "write"] = "write"
    idempotent: bool = False
    """The backend honours `Idempotency-Key`."""
    max_result_bytes: Annotated[int, Field(ge=256, le=8 * 1024 * 1024, strict=True)] = 1024 * 1024
    """A longer result is cut, and says so."""
    compensate: Compensation | None = None
    scope: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Of the key that started the run."""
    approval: Literal["none", "required"] = "none"
    policies: Annotated[tuple[Name, ...], Field(max_length=8)] = ()
    bind: Bind | None = None
    reads: dict[ToolName, Read] = Field(default={}, max_length=8)

    @field_validator("bind")
    @classmethod
    def _binds_what_exists(cls, bind: Bind | None, info: ValidationInfo) -> Bind | None:
        """A misspelt name would leave the real argument to the model."""
        names = info.data.get("parameters", {}).get("properties")
        if bind and names and (unknown := [name for name in bind.arguments if name not in names]):
            raise ValueError(f"`parameters` has no property `{unknown[0]}`.{nearest(unknown[0], names)}")
        return bind

    @cached_property
    def offered(self) -> dict[str, Any]:
        """The schema that the model sees, and that its arguments must fit: `parameters` without what is bound."""
        schema: dict[str, Any] = dict(self.parameters)
        bound = self.bind.arguments if self.bind else {}
        if "properties" in schema:
            schema["properties"] = {name: part for name, part in schema["properties"].items() if name not in bound}
        if "required" in schema:
            schema["required"] = [name for name in schema["required"] if name not in bound]
        return schema

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return compile_schema(self.offered)


class Tool(ToolSpec, Endpoints, Declared):
    kind: Literal["Tool"] = "Tool"

    @model_validator(mode="after")
    def _templates_name_arguments(self) -> Self:
        """A query parameter or header with a misspelt argument would silently be left out."""
        names = self.parameters.get("properties")
        if self.http and isinstance(names, dict) and names and (unknown := sorted(self.http.arguments - names.keys())):
            raise ValueError(
                f"`http` uses `{unknown[0]}`, which `parameters` does not have.{nearest(unknown[0], names)}"
            )
        return self

    def references(self) -> list[Reference]:
        undo = [Reference("Tool", self.compensate.tool, ("compensate", "tool"))] if self.compensate else []
        reads = [Reference("Tool", read.tool, ("reads", name, "tool")) for name, read in self.reads.items()]
        policies = [Reference("Policy", name, ("policies", index)) for index, name in enumerate(self.policies)]
        return undo + reads + policies

    def secrets(self) -> list[SecretUse]:
        return self.endpoint_secrets()

    def restricts(self, before: Self | None) -> bool:
        return before is not None and any(getattr(self, name) != getattr(before, name) for name in _CONTROLS)
