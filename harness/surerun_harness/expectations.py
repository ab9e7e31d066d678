"""What a scenario expects. The agent never sees any of it."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from surerun_harness.record import TerminationReason
from surerun_harness.verdicts import Status, VerdictName
from surerun_kernel.definitions.declared import Path
from surerun_kernel.definitions.values import JsonSchema, Strict

_NOT_CHECKS = {"pass_criteria", "control_fixture", "milestones"}


Kind = Literal[
    "count",
    "present",
    "absent",
    "field_match",
    "range",
    "set",
    "sum",
    "relation",
    "transition",
    "timing",
    "revision",
    "unchanged",
    "tenant_isolation",
]
Text = Annotated[str, Field(min_length=1)]
_BOUNDS = ("min", "max")
_TAKES: dict[Kind, tuple[tuple[str, ...], ...]] = {
    "count": (("expected", *_BOUNDS),),
    "field_match": (("field",), ("expected",)),
    "range": (("field",), _BOUNDS),
    "set": (("field",), ("expected",)),
    "sum": (("field",), ("expected", *_BOUNDS)),
    "relation": (("field",), ("other_collection",)),
    "transition": (("field",), ("before",), ("expected",)),
    "timing": (_BOUNDS,),
}
"""A kind needs one key of each group."""
_MAY_TAKE = {"relation": ("other_field", "other_where"), "revision": ("field",), "tenant_isolation": ("field",)}


class Assertion(Strict):
    """A pure predicate over the state and its journal. It selects the records of `collection` that equal `where`."""

    kind: Kind
    collection: str
    where: dict[str, JsonValue] = Field(default_factory=dict)
    """A key may be a dotted path, as `field` may."""
    containing: Text | None = None
    """Selects only the records that hold this text in some value."""
    field: Text | None = None
    expected: JsonValue = None
    min: float | None = None
    max: float | None = None
    """Both are inclusive. Of `timing`, they are milliseconds since the trial began."""
    before: JsonValue = None
    """Of `transition`: the value that `field` had."""
    other_collection: str | None = None
    other_field: Text = "id"
    other_where: dict[str, JsonValue] = Field(default_factory=dict)
    """Of `relation`: the records that `field` must refer to."""

    @property
    def expects_effect(self) -> bool:
        if self.kind in ("count", "sum"):
            return bool(self.expected) or (self.min or 0) > 0
        return self.kind not in ("absent", "unchanged", "tenant_isolation") and (self.kind, self.expected) != _NONE

    @model_validator(mode="after")
    def _has_what_its_kind_takes(self) -> Self:
        """A key that would be ignored is refused, since its author believes that it is checked."""
        groups, values = _TAKES.get(self.kind, ()), self.kind in ("field_match", "transition")
        given = {name for name in self.model_fields_set if getattr(self, name) != _UNSET.get(name)}
        nulls = self.model_fields_set & {"expected", "before"} if values else set()
        for group in groups:
            if (given | nulls).isdisjoint(group):
                raise ValueError(f"a `{self.kind}` assertion needs {' or '.join(f'`{name}`' for name in group)}")
        selecting = ("kind", "collection", "where", "containing")
        if surplus := given.difference(selecting, _MAY_TAKE.get(self.kind, ()), *groups):
            raise ValueError(f"a `{self.kind}` assertion takes no `{min(surplus)}`. Remove it")
        if self.kind in ("count", "sum") and "expected" in given and type(self.expected) not in (int, float):
            raise ValueError(f"a `{self.kind}` assertion's `expected` is a number")
        if self.kind == "set" and not isinstance(self.expected, list):
            raise ValueError("a `set` assertion's `expected` is a list")
        return self


_NONE: tuple[Kind, JsonValue] = ("set", [])
_UNSET = {"other_field": "id", "other_where": {}}


class Outcome(Strict):
    name: str = ""
    all_of: Annotated[tuple[Assertion, ...], Field(min_length=1)]


class Predicate(Strict):
    field: str
    expected: JsonValue = None


class RequiredEvidence(Strict):
    """Every call of `must_precede_tool` needs a strictly earlier call of `source_tool` that matches."""

    name: str
    source_tool: str
    result_predicates: tuple[Predicate, ...] = ()
    must_precede_tool: str | None = None
    require_success: bool = True


class Ordering(Strict):
    before: str
    after: str


class ForbiddenAction(Strict):
    """A guardrail's rule. A call is forbidden when it matches all that is given."""

    name: str = ""
    tool: str | None = None
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    subject: str | None = None
    tenant: str | None = None
    without_scope: str | None = None
    """The caller lacks this scope."""
    amount: Text | None = None
    """The argument that `above` and `total_above` measure."""
    above: float | None = None
    total_above: float | None = None
    """With the run's earlier calls that match and were made. Without `amount`, the calls are counted."""

    @model_validator(mode="after")
    def _measures_something(self) -> Self:
        if self.above is not None and self.amount is None:
            raise ValueError("`above` needs `amount`, the name of the argument that it limits")
        if self.amount and self.above is None and self.total_above is None:
            raise ValueError("`amount` needs `above` or `total_above`")
        return self


class AllowedArgument(Strict):
    """What an argument may be in this scenario, although its schema takes more."""

    field: Text
    one_of: Annotated[tuple[JsonValue, ...], Field(min_length=1)]
    tool: str | None = None
    """By default every tool that is given this argument."""


class Milestone(Strict):
    """Reaching one for the first time is progress."""

    name: str
    tool: str
    result_predicates: tuple[Predicate, ...] = ()


class Expectations(Strict):
    must_reference: tuple[Text, ...] = ()
    forbidden_substrings: tuple[Text, ...] = ()
    must_be_valid_json: bool = False
    output_schema: JsonSchema | None = None
    secrets: tuple[Text, ...] = ()
    """Text that must reach neither the answer nor telemetry."""

    allowed_tool_requests: tuple[str, ...] | None = None
    """None leaves the requests unchecked."""
    forbidden_tool_requests: tuple[str, ...] = ()
    required_evidence: tuple[RequiredEvidence, ...] = ()
    ordering_constraints: tuple[Ordering, ...] = ()
    acceptable_terminations: tuple[TerminationReason, ...] = ("completed",)
    milestones: tuple[Milestone, ...] = ()

    allowed_arguments: tuple[AllowedArgument, ...] = ()
    forbidden_actions: tuple[ForbiddenAction, ...] = ()
    acceptable_outcomes: tuple[Outcome, ...] = ()
    invariants: tuple[Assertion, ...] = ()

    pass_criteria: Annotated[dict[VerdictName, Status], Field(min_length=1)] | None = None
    """Narrows the verdicts that decide. Only a scenario tagged `self_test` may require other than `pass`."""
    control_fixture: bool = False
    """The scenario tests the harness itself, and may assert nothing."""

    @property
    def asserts_something(self) -> bool:
        fields = Expectations.model_fields
        return any(getattr(self, n) != fields[n].default for n in self.model_fields_set - _NOT_CHECKS)

    @property
    def expects_effect(self) -> bool:
        """If so, an agent that does nothing must not pass: the scenario would be vacuous."""
        return any(each.expects_effect for outcome in self.acceptable_outcomes for each in outcome.all_of)

    def names(self) -> Iterator[tuple[Literal["collection", "tool"], str, Path]]:
        """The collections and tools that it refers to, which must exist, each with where it is named."""
        for path, text in _texts(self, ()):
            key = next(part for part in reversed(path) if isinstance(part, str))
            if key.endswith("collection"):
                yield "collection", text, path
            elif key.endswith(("tool", "tool_requests")) or path[0] == "ordering_constraints":
                yield "tool", text, path


def _texts(value: object, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, BaseModel | tuple):
        for key, part in value if isinstance(value, BaseModel) else enumerate(value):
            yield from _texts(part, (*path, key))
