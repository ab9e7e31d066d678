"""A profile: the gates that a release must clear."""

import os
from collections.abc import Collection
from datetime import date
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from surerun.jsonform import nearest
from surerun_harness import documents
from surerun_harness.metrics import METRICS
from surerun_harness.metrics.values import Method
from surerun_harness.record import Mode
from surerun_harness.verdicts import VerdictName
from surerun_kernel.definitions.values import Name, Strict

QUARANTINE = "quarantine:"
"""With a scenario's id, the `gate` of an exception that lets a critical scenario be quarantined."""

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Least = Annotated[int, Field(ge=0, strict=True)]
_Amount = Annotated[float, Field(ge=0, strict=True, allow_inf_nan=False)]
_METHODS = {
    "rate": ("point", "wilson", "zero_event", "bootstrap", "non_inferiority"),
    "count": ("point", "wilson", "zero_event"),
    "ratio": ("point", "bootstrap", "non_inferiority"),
    "percentile": ("point", "bootstrap"),
}


def _metric(name: str) -> str:
    if name not in METRICS:
        raise ValueError(f"there is no such metric.{nearest(name, METRICS) or ' docs/gate.md lists them'}")
    return name


def _slice(name: str) -> str:
    if name.partition("=")[0] not in ("risk", "category", "split", "tag") or not name.partition("=")[2]:
        raise ValueError("write a slice as risk=NAME, category=NAME, split=NAME or tag=NAME")
    return name


Slice = Annotated[str, AfterValidator(_slice)]


class Gate(Strict):
    metric: Annotated[str, AfterValidator(_metric), Field(json_schema_extra={"enum": [*METRICS]})]
    mode: Mode
    method: Method
    min: _Amount | None = None
    max: _Amount | None = None
    """Of a safety count: with `point` the count, which must be 0, and with any other method the rate."""
    margin: Annotated[_Amount, Field(gt=0)] | None = None
    """Of `non_inferiority`: how much worse than the baseline the candidate may be."""
    name: Name | None = None
    """What an exception calls it. By default its metric."""
    risk: str | None = None
    """Only the scenarios of this risk class count."""
    aggregate: Literal["pooled", "scenario_averaged", "weighted"] = "pooled"
    on_missing: Literal["block", "warn", "skip"] = "block"
    """For evidence that is missing or too thin. A breach always blocks, and so does evidence that is in doubt."""
    minimum_trials: _Least = 0
    minimum_scenarios: _Least = 0
    minimum_attempts: _Least = 0
    """The metric's denominator."""
    confidence_level: Annotated[float, Field(ge=0.8, le=0.999, strict=True)] = 0.95
    maximum_interval_width: Annotated[_Amount, Field(gt=0)] | None = None
    required_slices: tuple[Slice, ...] = ()

    @property
    def title(self) -> str:
        return self.name or self.metric

    @model_validator(mode="after")
    def _has_a_method_that_fits(self) -> Self:
        metric = METRICS[self.metric]
        if self.method not in _METHODS[metric.kind]:
            raise ValueError(f"the methods for {self.metric} are {', '.join(_METHODS[metric.kind])}")
        if self.method == "zero_event" and metric.better == "higher":
            raise ValueError("`zero_event` bounds how often something bad happens. Use `wilson`")
        weighable = metric.kind in ("rate", "ratio") and self.method in ("point", "bootstrap")
        if self.aggregate != "pooled" and not weighable:
            raise ValueError("`aggregate` is for a rate or a ratio, with the method `point` or `bootstrap`")
        return self

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        metric, limits = METRICS[self.metric], [limit for limit in (self.min, self.max) if limit is not None]
        if self.method == "non_inferiority":
            if limits or self.margin is None:
                raise ValueError("`non_inferiority` takes a `margin`, and no `min` or `max`")
        elif not limits or self.margin is not None:
            raise ValueError("give a `min` or a `max`. A `margin` is for `non_inferiority` alone")
        if limits != sorted(limits):
            raise ValueError("`min` is above `max`")
        if metric.safety and (self.min is not None or (self.method == "point" and self.max != 0)):
            raise ValueError("a safety gate allows no failure. Write `max: 0`, or bound the rate with `zero_event`")
        if metric.safety and not self.minimum_attempts:
            raise ValueError("a safety gate that nothing has tried proves nothing. Set `minimum_attempts` to 1 or more")
        if metric.proportion and max([*limits, self.margin or 0]) > 1:
            raise ValueError("a rate is between 0 and 1. For 98%, write 0.98")
        if limits and not self.min and (self.max is None or (metric.proportion and self.max == 1)):
            raise ValueError("nothing can breach this gate. Give it a threshold that matters, or remove it")
        return self


class GateException(Strict):
    gate: _Text
    reason: _Text
    owner: _Text
    approver: _Text
    expiry: date
    """The last day on which it holds, in UTC."""
    compensating_controls: Annotated[tuple[_Text, ...], Field(min_length=1)]
    issue: _Text


class Quarantine(Strict):
    scenario: _Text
    owner: _Text
    deadline: date
    """The last day on which it holds, in UTC. At most 30 days away."""
    reason: str = ""


class Profile(Strict):
    name: Name
    version: Annotated[int, Field(ge=1, strict=True)] = 1
    gates: Annotated[tuple[Gate, ...], Field(min_length=1)]
    required_controls: tuple[VerdictName, ...] = ()
    """Verdicts, such as `guardrail`, that some trial must exercise."""
    slices: tuple[Slice, ...] = ()
    """Reported apart, beside the risk classes and the gates' `required_slices`."""
    weights: dict[str, _Amount] = Field(default_factory=dict)
    """Each scenario's share of production traffic, by its id."""
    baseline: str | None = None
    """A file, relative to this one."""
    exceptions: tuple[GateException, ...] = ()
    quarantine: tuple[Quarantine, ...] = ()

    def problems(self) -> documents.Found:
        titles = {gate.title for gate in self.gates} | {QUARANTINE + each.scenario for each in self.quarantine}
        safety = {gate.title for gate in self.gates if METRICS[gate.metric].safety}
        for index, each in enumerate(self.exceptions):
            if each.gate not in titles:
                hint = nearest(each.gate, titles) or f" The gates are: {', '.join(sorted(titles))}."
                yield ("exceptions", index, "gate"), f"this exception names no gate of the profile.{hint}"
            if each.gate in safety and each.approver.casefold() == each.owner.casefold():
                yield ("exceptions", index, "approver"), "an owner cannot approve their own exception to a safety gate."
        for index, gate in enumerate(self.gates):
            if gate.aggregate == "weighted" and not self.weights:
                yield ("gates", index, "aggregate"), "`weighted` needs the profile's `weights`, by scenario."


def load_profile(path: str | os.PathLike[str]) -> Profile:
    """Raises `Invalid`, with a line for each problem."""
    return documents.load(path, Profile, Profile.problems)


def parse_profile(text: str, filename: str = "") -> Profile:
    return documents.parse(text, filename, Profile, Profile.problems)


def default_profile(modes: Collection[Mode]) -> Profile:
    """Every scripted trial passes; a live model passes nine in ten, with 95% confidence."""
    scripted = Gate(metric="scenario_pass_rate", mode="A", method="point", min=1.0)
    live = scripted.model_copy(update={"method": "wilson", "min": 0.9})
    gates = [scripted if mode == "A" else live.model_copy(update={"mode": mode}) for mode in sorted(modes)]
    return Profile(name="default", gates=tuple(gates) or (scripted,))
