"""Apps, and the limits of their runs."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator

from surerun_kernel.definitions.declared import Declared, Reference, SecretUse
from surerun_kernel.definitions.notify import Notify
from surerun_kernel.definitions.values import JsonSchema, Money, Name, Seconds, Strict, ToolName

Count = Annotated[int, Field(ge=1, le=10**9, strict=True)]


class Limits(Strict):
    steps: Annotated[int, Field(ge=1, le=10_000, strict=True)] = 30
    """Model turns and tool calls together."""
    tool_calls: Count | None = None
    tokens: Count | None = None
    """Input and output, over all model turns."""
    max_output_tokens: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] = 4096
    """Of each model turn."""
    cost_usd: Money | None = None
    deadline: Seconds | None = None
    attempts: Annotated[int, Field(ge=1, le=20, strict=True)] = 5
    """Of each step whose failure may pass."""
    repairs: Annotated[int, Field(ge=0, le=10, strict=True)] = 1
    """Further turns for an answer that does not fit `output_schema`."""


class LoopRules(Strict):
    """When a run is going nowhere. A rule set to 0 is off."""

    exact_repeat: Annotated[int, Field(ge=0, le=1000, strict=True)] = 4
    """The same calls got the same results this many turns in a row."""
    cycle: Annotated[int, Field(ge=0, le=100, strict=True)] = 2
    """A pattern of two to four turns came round this many times without progress."""
    stall: Annotated[int, Field(ge=0, le=1000, strict=True)] = 8
    """This many turns in a row made no progress."""
    amplification: Annotated[float, Field(ge=0)] = 0
    """More than this many calls were made for each that made progress."""
    exempt: tuple[ToolName, ...] = ()
    """Tools that are meant to be called again and again, such as one that polls."""


class AppSpec(Strict):
    name: Name
    model: Name
    prompt: str = ""
    tools: Annotated[tuple[ToolName, ...], Field(max_length=512)] = ()
    input_schema: JsonSchema | None = None
    output_schema: JsonSchema | None = None
    approval: Literal["none", "required"] = "none"
    """Whether a person must approve the result before it is published."""
    approval_timeout: Seconds = 86400
    memory: Literal["none", "read", "write"] = "none"
    """`read` shows the model the caller's memories; `write` also gives it the tool `remember`."""
    limits: Limits = Field(default_factory=Limits)
    loops: LoopRules = Field(default_factory=LoopRules)

    @field_validator("tools")
    @classmethod
    def _each_once(cls, tools: tuple[str, ...]) -> tuple[str, ...]:
        if repeated := [name for name, count in Counter(tools).items() if count > 1]:
            raise ValueError(f"`{repeated[0]}` is listed twice; remove one")
        return tools


class App(AppSpec, Declared):
    kind: Literal["App"] = "App"
    notify: Notify | None = None

    def references(self) -> list[Reference]:
        tools = [Reference("Tool", name, ("tools", index)) for index, name in enumerate(self.tools)]
        return [Reference("Model", self.model, ("model",)), *tools]

    def secrets(self) -> list[SecretUse]:
        return self.notify.secrets() if self.notify else []

    def secret_problem(self, variable: str, secret: str) -> str:
        return self.notify.secret_problem(variable, secret) if self.notify else ""

    def restricts(self, before: Self | None) -> bool:
        """Once `apply` has returned, no gateway judges a run's event by the earlier `notify`."""
        return self.notify != (before and before.notify)
