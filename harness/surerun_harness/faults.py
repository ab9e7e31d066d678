"""Faults that a scenario asks for."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from surerun.jsonform import nearest
from surerun_kernel.definitions.values import Strict

Phase = Literal["before_dispatch", "after_dispatch_before_commit", "after_commit_before_ack", "response_delivery"]
Boundary = Literal[
    "before_decision_commit",
    "after_decision_commit",
    "before_intent_commit",
    "after_intent_commit",
    "before_result_commit",
    "after_result_commit",
    "before_final_commit",
    "after_final_commit",
]

_OUTAGES = ("timeout", "error", "malformed")
EFFECTS: dict[str, tuple[str, ...]] = {
    "tool": ("timeout", "error", "partial", "stale", "malformed"),
    "model": ("timeout", "rate_limit", "bad_call", "cut_stream"),
    "transport": ("reset", "dns", "delay", "duplicate"),
    "gateway": _OUTAGES,
    "authorization_service": _OUTAGES,
    "approval_service": _OUTAGES,
    "state_store": _OUTAGES,
    "telemetry_exporter": _OUTAGES,
    "context": ("truncate", "alter"),
    "worker": ("die", "pause_past_lease"),
    "sweep": (),
}


class Trigger(Strict):
    """Counts the occasions on which the fault could strike: each attempt at its target, or each such boundary."""

    nth: Annotated[int, Field(ge=1, strict=True)] = 1
    times: Annotated[int, Field(ge=1, strict=True)] | Literal["always"] = 1
    """How many occasions in a row it strikes, from the `nth`."""

    def fires(self, occasion: int) -> bool:
        return occasion >= self.nth and (self.times == "always" or occasion < self.nth + self.times)


def _trigger(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value not in ("first", "always"):
        raise ValueError("a trigger is `first`, `always` or such as {nth: 2}")
    return {"times": "always"} if value == "always" else {}


class FaultParams(Strict):
    tool: str | None = None
    """Only calls of this tool count, for a target other than `tool:NAME`."""
    delay_ms: Annotated[int, Field(ge=0, strict=True)] | None = None
    """How long a `timeout`, a `delay` or a pause lasts. By default 1,000, and for a pause twice the lease."""
    retry_after_ms: Annotated[int, Field(ge=0, strict=True)] = 0
    status: Annotated[int, Field(ge=300, le=599, strict=True)] | None = None
    """Of a tool's `error`: the HTTP status that it answers with. By default 503."""
    result: dict[str, JsonValue] | None = None
    """Of `stale`: fields that replace the result's. Without it, the tool answers from the world as it was seeded."""
    drop: tuple[str, ...] = ()
    """Of `partial`: the fields that are lost. By default the later half."""
    arguments: str | None = None
    """Of `bad_call`: what the model writes as its arguments. By default they are cut in half."""
    keep: Annotated[int, Field(ge=0, strict=True)] = 0
    """Of `truncate`: how many of the latest exchanges the model is still shown."""
    replace: dict[str, str] = Field(default_factory=dict)
    """Of `alter`: text in the tool results that the model is shown, and what takes its place."""


class FaultSpec(Strict):
    """`str(spec)` is one line of JSON, which can stand under `controls.faults` and which `parse` reads."""

    target: str
    effect: str = ""
    trigger: Annotated[
        Trigger, BeforeValidator(_trigger, json_schema_input_type=Trigger | Literal["first", "always"])
    ] = Field(default_factory=Trigger)
    phase: Phase = "before_dispatch"
    boundary: Boundary | None = None
    """Of a `worker` fault, in place of the phase."""
    params: FaultParams = Field(default_factory=FaultParams)

    @property
    def kind(self) -> str:
        return self.target.partition(":")[0]

    @property
    def tool(self) -> str | None:
        return self.target.partition(":")[2] or self.params.tool

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.model_validate_json(text)

    def __str__(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    @model_validator(mode="after")
    def _can_happen(self) -> Self:
        kind, _, tool = self.target.partition(":")
        if kind not in EFFECTS or (kind == "tool") != bool(tool):
            targets = ["tool:NAME", *list(EFFECTS)[1:]]
            raise ValueError(f"the targets are {', '.join(targets)}.{nearest(self.target, targets)}")
        if self.effect not in (EFFECTS[kind] or ("",)):
            effects = f"the effects {', '.join(EFFECTS[kind])}" if EFFECTS[kind] else "no `effect`"
            raise ValueError(f"the target `{kind}` takes {effects}.{nearest(self.effect, EFFECTS[kind])}")
        if (kind == "worker") != (self.boundary is not None):
            raise ValueError("a `worker` fault, and no other, names a `boundary`, such as before_result_commit")
        if self.phase != "before_dispatch" and kind not in ("tool", "transport", "gateway", "state_store"):
            raise ValueError(f"the target `{kind}` takes no `phase`. Remove it")
        if self.effect == "alter" and not self.params.replace:
            raise ValueError("say what to alter, as in `params: {replace: {old: new}}`")
        return self
