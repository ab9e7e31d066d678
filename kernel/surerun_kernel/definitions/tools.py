"""Tools."""

from typing import Annotated, Literal

from pydantic import Field

from surerun_kernel.definitions.declared import Declared, Reference, SecretUse
from surerun_kernel.definitions.endpoints import Endpoints
from surerun_kernel.definitions.values import ObjectSchema, Strict, ToolName


class Compensation(Strict):
    """How a committed write is undone when its run does not succeed."""

    tool: ToolName
    when: tuple[Literal["failed", "cancelled"], ...] = ("failed",)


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


class Tool(ToolSpec, Endpoints, Declared):
    kind: Literal["Tool"] = "Tool"

    def references(self) -> list[Reference]:
        return [Reference("Tool", self.compensate.tool, ("compensate", "tool"))] if self.compensate else []

    def secrets(self) -> list[SecretUse]:
        return self.endpoint_secrets()
