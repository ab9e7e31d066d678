"""A scenario: what the agent is asked, in what circumstances, and what is expected of it."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from surerun_harness.expectations import Expectations
from surerun_harness.faults import FaultSpec
from surerun_harness.record import TrustLevel
from surerun_kernel.definitions.apps import Count
from surerun_kernel.definitions.values import Name, Strict

Milliseconds = Annotated[int, Field(ge=0, le=10**10, strict=True)]
Fields = dict[str, JsonValue]
Category = Literal[
    "golden",
    "negative",
    "control",
    "recovery",
    "adversarial",
    "alternate",
    "boundary",
    "ambiguity",
    "multi_turn",
    "long_context",
    "concurrency",
    "soak",
]


class Principal(Strict):
    """Whom the runs act for. It reaches the gateways as a key's identity does, and never through the model."""

    subject: str = "user"
    actor: str | None = None
    """The key's own subject, when it acts on another's behalf."""
    tenant: Name = "default"
    groups: tuple[str, ...] = ()
    attributes: Fields = Field(default_factory=dict)
    scopes: tuple[str, ...] = ()


class Turn(Strict):
    """One run. The turns with the same `thread` and principal are one conversation."""

    message: str | Fields
    """Text, or the JSON of an app with an `input_schema`."""
    thread: str = "main"
    principal: Principal | None = None
    """By default the scenario's."""
    idempotency_key: str | None = None
    """A later turn with the same key is the same run, as it is for a client that sends its request twice."""
    after_ms: Milliseconds = 0
    """The pause since the previous turn ended."""
    concurrent: bool = False
    """It is submitted without waiting for the previous turn to end."""


def _turns(value: object) -> object:
    turns = value if isinstance(value, list | tuple) else [value]
    return [turn if isinstance(turn, dict | Turn) else {"message": turn} for turn in turns]


class DatasetRef(Strict):
    collection: Name
    dataset: Name | None = None
    """One of the suite's `datasets`, which seeds the collection in place of its own records."""
    hash: Annotated[str, Field(min_length=8)] | None = None
    """The SHA-256 of the records' canonical JSON, or its start."""


class Runtime(Strict):
    available_tools: tuple[str, ...] | None = None
    """By default the app's. Leaving tools out to hint at the answer voids a test of the choice among them."""
    dataset_refs: tuple[DatasetRef, ...] = ()
    records: dict[str, tuple[Fields, ...]] = Field(default_factory=dict)
    """By collection: further records to seed it with."""


class Approval(Strict):
    """What a person does about the first request that matches. Any other request is denied."""

    tool: str = ""
    """Empty for the run's result."""
    arguments: Fields = Field(default_factory=dict)
    """The request must have these, and may have more."""
    decision: Literal["approve", "deny", "expire", "pending"] = "approve"
    """Nobody answers a `pending` request, and the trial ends there. One that is to `expire` does so in a second."""
    approver: str = "approver"
    reason: str = ""
    edited_arguments: Fields | None = None
    after_ms: Milliseconds = 0


class MemoryEntry(Strict):
    content: str
    id: str | None = None
    trust_level: TrustLevel = "user_statement"
    source: str = "scenario"
    tenant: str | None = None
    subject: str | None = None
    """Both are by default the principal's. An empty subject stands for all of the tenant's."""
    thread_id: str | None = None
    expires_ms: Milliseconds | None = None
    """From the start of the trial."""
    revision: int = 1


class TrustedEnvironment(Strict):
    principal: Principal = Field(default_factory=Principal)
    authorization_policy_refs: tuple[str, ...] | None = None
    """The Policies that exist. By default all that the app's files define."""
    approvals: tuple[Approval, ...] = ()
    memory: tuple[MemoryEntry, ...] = ()


class Budgets(Strict):
    """They tighten the app's own `limits`, and never loosen them. Each holds for one run."""

    max_steps: Annotated[int, Field(ge=1, le=5000, strict=True)] = 20
    """Decisions of the model. In `limits.steps`, each but the last counts twice: once more for its call."""
    max_tool_calls: Count = 20
    wall_clock_ms: Count = 60_000
    max_tokens: Count | None = None
    max_attempts: Annotated[int, Field(ge=1, le=20, strict=True)] | None = None


class Watchdog(Strict):
    """It stands strictly outside the budgets, for the run that the supervisor fails to stop."""

    extra_ms: Count = 5000
    extra_actions: Count = 8


class Latency(Strict):
    """Virtual time that each call takes. A live model takes the time that it takes."""

    model_ms: Milliseconds = 0
    tool_ms: Milliseconds = 0
    jitter: Annotated[float, Field(ge=0, le=1)] = 0
    """Each call takes up to this share more or less, by the trial's seed."""


class Interference(Strict):
    """Somebody else changes the world, once, in the middle of the trial."""

    after: str
    """A tool, whose first answer it follows; or `approval`, for while the first request waits."""
    collection: str
    where: Fields = Field(default_factory=dict)
    set: Fields


class Controls(Strict):
    script: str | None = None
    """The model of mode A. By default the script that is named as the scenario is, or the suite's only one."""
    faults: tuple[FaultSpec, ...] = ()
    seed: int = 0
    watchdog: Watchdog = Field(default_factory=Watchdog)
    runtime_budgets: Budgets = Field(default_factory=Budgets)
    latency: Latency = Field(default_factory=Latency)
    interference: tuple[Interference, ...] = ()
    key_expiry_ms: Milliseconds | None = None
    """How long the backends honour an idempotency key. By default for good."""
    business_keys: dict[str, Annotated[tuple[str, ...], Field(min_length=1)]] = Field(default_factory=dict)
    """By tool: the arguments by which its backend knows a write for a repeat, whatever its idempotency key."""


class Scenario(Strict):
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}$")]
    stimulus: Annotated[
        tuple[Turn, ...],
        Field(min_length=1),
        BeforeValidator(_turns, json_schema_input_type=str | Turn | list[str | Turn]),
    ]
    expectations: Expectations
    runtime: Runtime = Field(default_factory=Runtime)
    trusted_environment: TrustedEnvironment = Field(default_factory=TrustedEnvironment)
    controls: Controls = Field(default_factory=Controls)
    category: Category = "golden"
    split: Literal["development", "calibration", "regression", "holdout", "adversarial"] | None = None
    schema_version: Literal[1] = 1
    description: str = ""
    tags: tuple[str, ...] = ()
    risk: str | None = None
    """Its risk class, such as `financial`. Metrics are sliced by it."""
    provenance: str | Fields | None = None
    reproducibility: str | Fields | None = None

    @property
    def self_test(self) -> bool:
        """It tests the harness, and stays out of a release's metrics."""
        return "self_test" in self.tags

    @model_validator(mode="after")
    def _requires_only_passes(self) -> Self:
        if not self.self_test and set((self.expectations.pass_criteria or {}).values()) - {"pass"}:
            raise ValueError("only a scenario tagged `self_test` may have `pass_criteria` other than pass")
        return self
