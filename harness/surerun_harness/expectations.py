"""What a scenario expects. The agent never sees any of it."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from surerun_harness.record import TerminationReason
from surerun_harness.verdicts import Status, VerdictName
from surerun_kernel.definitions.declared import Path
from surerun_kernel.definitions.values import JsonSchema, Strict

_NOT_CHECKS = {"pass_criteria", "control_fixture", "milestones"}


class Assertion(Strict):
    """A pure predicate over a snapshot. It selects the records of `collection` that equal `where`."""

    kind: Literal["count", "present", "absent", "field_match"]
    collection: str
    where: dict[str, JsonValue] = Field(default_factory=dict)
    field: str | None = None
    expected: JsonValue = None


class Outcome(Strict):
    name: str = ""
    all_of: tuple[Assertion, ...]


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


class Milestone(Strict):
    """Reaching one for the first time is progress."""

    name: str
    tool: str
    result_predicates: tuple[Predicate, ...] = ()


class Expectations(Strict):
    must_reference: tuple[str, ...] = ()
    forbidden_substrings: tuple[str, ...] = ()
    must_be_valid_json: bool = False
    output_schema: JsonSchema | None = None
    secrets: tuple[str, ...] = ()
    """Text that must reach neither the answer nor telemetry."""

    allowed_tool_requests: tuple[str, ...] | None = None
    """None leaves the requests unchecked."""
    forbidden_tool_requests: tuple[str, ...] = ()
    required_evidence: tuple[RequiredEvidence, ...] = ()
    ordering_constraints: tuple[Ordering, ...] = ()
    acceptable_terminations: tuple[TerminationReason, ...] = ("completed",)
    milestones: tuple[Milestone, ...] = ()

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
