"""Policies: rules in CEL on who may call a tool, and with what. They are live, and no release pins them."""

import hashlib
from collections import Counter
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from surerun_kernel import expressions
from surerun_kernel.definitions.declared import Declared
from surerun_kernel.definitions.values import Amount, Name, Strict, ToolName

BIND_VARIABLES = (
    *(f"caller.{name}" for name in ("subject", "groups", "attributes", "actor", "scopes")),
    *(f"run.{name}" for name in ("tenant", "app", "id", "thread")),
)
"""Declared field by field, so that a misspelt one is found by `apply`."""
READ_VARIABLES = (*BIND_VARIABLES, "tool", "args")
RULE_VARIABLES = (*READ_VARIABLES, "reads")
UNDO_VARIABLES = (*BIND_VARIABLES, "args", "result")


def cel(variables: tuple[str, ...], *, boolean: bool = False) -> AfterValidator:
    """Only a file is checked. What was stored has been, and a service that merely reads it need not load CEL."""

    def check(text: str, info: ValidationInfo) -> str:
        if info.mode == "python":
            expressions.check(text, variables, boolean=boolean)
        return text

    return AfterValidator(check)


Condition = Annotated[str, cel(RULE_VARIABLES, boolean=True)]
Value = Annotated[str, cel(RULE_VARIABLES)]
FieldPath = Annotated[str, Field(pattern=r"^[^.]+(\.[^.]+)*$", max_length=200)]


class MaximumAmount(Strict):
    of: Value
    limit: Amount


class CurrentRevision(Strict):
    now: Value
    """The record's revision, from the tool's `reads`. An approval holds only while it stays the same."""
    seen: Value | None = None
    """The revision that the model based the call on."""


class Rule(Strict):
    name: ToolName
    """The reason in the code of a denial."""
    when: Condition | None = None
    require: Condition | None = None
    maximum_amount: MaximumAmount | None = None
    current_revision: CurrentRevision | None = None
    approval: Literal["none", "required"] = "none"
    redact: Annotated[tuple[FieldPath, ...], Field(max_length=64)] = ()
    message: Annotated[str, Field(max_length=1000)] = ""
    """Told to the model in place of the generic refusal, and to whoever is asked for approval."""

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.require or self.maximum_amount or self.current_revision or self.redact or self.approval != "none"):
            raise ValueError("give a rule `require`, `maximum_amount`, `current_revision`, `approval` or `redact`")
        return self


class Cap(Strict):
    """Over all of one run's calls of the tools that name the policy."""

    name: ToolName
    when: Condition | None = None
    total: Value | None = None
    """What each call adds. Without it, calls are counted."""
    limit: Amount
    message: Annotated[str, Field(max_length=1000)] = ""


class Policy(Declared):
    kind: Literal["Policy"] = "Policy"
    name: Name
    description: str = ""
    rules: Annotated[tuple[Rule, ...], Field(max_length=64)] = ()
    caps: Annotated[tuple[Cap, ...], Field(max_length=16)] = ()

    @field_validator("rules", "caps")
    @classmethod
    def _named_apart(cls, parts: tuple[Rule | Cap, ...]) -> tuple[Rule | Cap, ...]:
        if repeated := [name for name, count in Counter(part.name for part in parts).items() if count > 1]:
            raise ValueError(f"two are named `{repeated[0]}`; rename one")
        return parts

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]

    def restricts(self, before: Self | None) -> bool:
        return before is not None
