"""How much load, of what, and what must hold under it."""

import os
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from surerun_harness import documents
from surerun_harness.faults import FaultSpec
from surerun_harness.load.presets import PRESETS, PresetName
from surerun_harness.scenario import Latency
from surerun_kernel.definitions.apps import Count
from surerun_kernel.definitions.values import LONGEST_SECONDS, EnvName, Money, Name, Seconds, Strict, parse_duration

Label = Literal["A1", "A2", "B", "C"]
"""Scripted in virtual time; scripted in real time, which measures the harness; a live model; a deployed stack."""

MOST_WORKFLOWS = 200_000
_WARM = 0.1

_Pause = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=LONGEST_SECONDS, strict=True)]
_Share = Annotated[float, Field(ge=0, le=1, strict=True)]
_Positive = Annotated[float, Field(ge=1e-6, le=1e9, strict=True)]


class Shares(Strict):
    """Of all workflows. A scenario belongs to the first of these that has a share and that it fits."""

    fault: _Share | None = None
    long_context: _Share | None = None
    multi_turn: _Share | None = None
    sensitive: _Share | None = None


class WorkloadMix(Strict):
    weights: dict[str, _Positive] = Field(default_factory=dict)
    """By scenario. If any is given, only those run. By default all but self-tests run, equally often."""
    shares: Shares = Field(default_factory=Shares)
    think_time: _Pause = 0
    """A closed model's user waits this long, on average, after each workflow."""
    tenants: tuple[Name, ...] = ()
    accounts: tuple[str, ...] = ()
    """Each workflow draws its principal's tenant and subject from these. By default they are the scenario's."""


class Goals(Strict):
    """A level of load is sustained if all of these hold, and no safety failure happens."""

    success_rate: _Share = 0.99
    timeout_rate: _Share = 0.01
    latency_p95_ms: _Positive | None = None
    queue_wait_ms: _Positive = 1000
    """The mean."""
    cost_per_success_usd: _Positive | None = None
    headroom: _Share = 0.2
    """The share of `max_in_flight`, and in A2 of the core, that stays unused on average."""


class LiveRunBudget(Strict):
    """Nothing starts that could pass one of these."""

    workflows: Count
    model_calls: Count
    tokens: Count
    cost_usd: Money
    duration: Seconds


class LiveRun(Strict):
    model: str
    """The id of the model that will be called, which must be the app's."""
    sanitized_data: Literal[True]
    """Confirms that the scenarios hold nothing that may not be sent to it."""
    max_rate: _Positive
    """Workflows that may start each second."""
    budget: LiveRunBudget
    sandbox_tools: tuple[str, ...] = ()
    """Of mode C: the write tools whose backends on that stack are sandboxes. Any other write tool is refused."""
    key_envs: dict[Name, EnvName] = Field(default_factory=dict)
    """Of mode C: the variable that holds the key of each of the mix's tenants."""


@dataclass(frozen=True, slots=True)
class Stage:
    name: Literal["warm-up", "ramp", "hold", "cool-down"]
    start: float
    seconds: float
    first_level: float
    last_level: float
    faults: tuple[FaultSpec, ...] = ()

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def level(self, at: float) -> float:
        return self.first_level + (self.last_level - self.first_level) * (at - self.start) / self.seconds


class LoadProfile(Strict):
    preset: PresetName = "smoke"
    workload_model: Literal["open", "closed"] = "open"
    arrivals: Literal["constant", "poisson", "trace_replay"] = "constant"
    rate: _Positive = 10
    """Of an open model: workflows a second."""
    users: Annotated[int, Field(ge=1, le=10_000, strict=True)] = 10
    """Of a closed model."""
    trace: tuple[_Pause, ...] = ()
    """Of `trace_replay`: when each workflow arrives, in seconds. It takes the place of the preset's stages."""
    duration: Seconds | None = None
    """Of each hold. This and the next three are by default the preset's."""
    warm_up: _Pause | None = None
    ramp: _Pause | None = None
    cool_down: _Pause | None = None
    max_in_flight: Annotated[int, Field(ge=1, le=10_000, strict=True)] = 100
    max_queue: Annotated[int, Field(ge=0, le=MOST_WORKFLOWS, strict=True)] = 1000
    overload_policy: Literal["queue", "reject", "drop"] = "queue"
    """With no place free: wait, unless the queue is full; be refused at once; or wait, and displace the oldest."""
    timeout: Annotated[Seconds, Field(ge=0.001, le=86400)] = 60
    """Each run's deadline. After the last stage, what is queued gets as long to start."""
    latency: Latency = Field(default_factory=lambda: Latency(model_ms=500, tool_ms=50, jitter=0.2))
    """Of A1: what calls take in the scenarios that do not say."""
    seed: int = 0
    mix: WorkloadMix = Field(default_factory=WorkloadMix)
    goals: Goals = Field(default_factory=Goals)
    live: LiveRun | None = None

    def stages(self) -> list[Stage]:
        if self.arrivals == "trace_replay":
            return [Stage("hold", 0, self.duration or max(self.trace) + 0.001, 1, 1)]
        preset = PRESETS[self.preset]
        given = {name: value for name in ("warm_up", "ramp", "cool_down") if (value := getattr(self, name)) is not None}
        preset = preset._replace(**given, hold=self.duration or preset.hold)
        first, last = preset.holds[0].level, preset.holds[-1].level
        stages = [Stage("warm-up", 0, preset.warm_up, _WARM * first, _WARM * first)]
        stages.append(Stage("ramp", stages[-1].end, preset.ramp, _WARM * first, first))
        for level, faults in preset.holds:
            stages.append(Stage("hold", stages[-1].end, preset.hold, level, level, tuple(map(FaultSpec.parse, faults))))
        stages.append(Stage("cool-down", stages[-1].end, preset.cool_down, last, 0))
        return [stage for stage in stages if stage.seconds]

    def problems(self) -> documents.Found:
        given, replay, closed = self.model_fields_set, self.arrivals == "trace_replay", self.workload_model == "closed"
        unused = {"rate", "arrivals", "trace"} if closed else {"users"}
        unused |= {"rate", "preset", "warm_up", "ramp", "cool_down"} if replay else {"trace"}
        for key in sorted(given & unused):
            yield (key,), f"`{key}` has no effect on {'closed' if closed else self.arrivals} load. Remove it."
        if self.mix.think_time and not closed:
            yield ("mix", "think_time"), "open arrivals wait for nobody. Set `workload_model: closed`."
        if sum(share or 0 for _, share in self.mix.shares) > 1 + 1e-9:
            yield ("mix", "shares"), "the shares add up to more than 1."
        if replay and not self.trace:
            yield ("arrivals",), "`trace_replay` needs a `trace`: the second at which each workflow arrives."
        elif replay and max(self.trace) >= self.stages()[0].end:
            yield ("duration",), "the trace goes on past `duration`. Lengthen or remove it."
        elif not closed and (offered := self.offered()) > MOST_WORKFLOWS:
            remedy = "Lower `rate` or `duration`."
            yield ("rate",), f"this would offer {offered:,.0f} workflows, and the most is {MOST_WORKFLOWS:,}. {remedy}"

    def offered(self) -> float:
        """By an open model, in all."""
        area = sum(stage.seconds * (stage.first_level + stage.last_level) / 2 for stage in self.stages())
        return len(self.trace) or self.rate * area


def load_profile(path: str | os.PathLike[str]) -> LoadProfile:
    """Raises `Invalid`, with a line for each problem."""
    return documents.load(path, LoadProfile, LoadProfile.problems)
