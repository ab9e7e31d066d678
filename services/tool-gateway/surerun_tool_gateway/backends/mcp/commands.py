"""The programs that the operator lets the gateway start as MCP servers."""

import shlex
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from surerun_kernel.definitions.values import Strict


class Command(Strict):
    run: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda run: shlex.split(run) if isinstance(run, str) else run),
        Field(min_length=1),
    ]
    secrets: frozenset[str] = frozenset()
    """The variables that a tenant may set. One such as `LD_PRELOAD` would let it run code of its own."""
    tenants: frozenset[str] | None = None
    """Those that may use it. None is all."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_command_line(cls, value: Any) -> Any:
        return {"run": value} if isinstance(value, str | list) else value
