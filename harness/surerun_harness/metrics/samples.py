"""What statistics need of one trial. It is small and can be pickled, so the record need not be kept or sent."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from surerun_harness.record import Mode
from surerun_harness.scenario import Scenario
from surerun_harness.verdicts import Status, TrialResult, TrialStatus, VerdictName

SampleStatus = Literal[TrialStatus, "vacuous"]


@dataclass(frozen=True, slots=True)
class Sample:
    scenario: str
    trial: int
    mode: Mode
    status: SampleStatus
    verdicts: Mapping[VerdictName, Status] = field(default_factory=dict)
    counts: Mapping[str, float] = field(default_factory=dict)
    """The verdicts' own, with tokens, costs and `calls:TOOL`. Those that are zero are left out."""
    slices: frozenset[str] = frozenset()
    """Such as `risk=financial`, `category=golden`, `split=holdout` and `tag=refunds`."""
    latency_ms: float = 0
    """On the trial's own clock, which in mode A is virtual."""
    censored: bool = False
    """It was cut off, so its latency would have been longer."""
    wall_ms: float = 0
    cpu_ms: float = 0
    unmet: tuple[VerdictName, ...] = ()
    versions: tuple[tuple[str, str], ...] = ()
    runs: tuple[str, ...] = ()
    """The ids of its runs."""


def sample_of(scenario: Scenario, result: TrialResult) -> Sample:
    record = result.record
    return Sample(
        scenario=record.scenario_id,
        trial=record.trial,
        mode=record.mode,
        status=result.status,
        verdicts={verdict.name: verdict.status for verdict in result.verdicts},
        counts=_counts(result),
        slices=slices_of(scenario),
        latency_ms=record.duration_ms,
        censored=record.terminated_by in ("watchdog", "harness") or record.termination_reason == "time_budget",
        wall_ms=result.wall_ms,
        cpu_ms=result.cpu_ms,
        unmet=result.unmet,
        versions=record.versions,
        runs=tuple(run.id for run in record.runs),
    )


def _counts(result: TrialResult) -> dict[str, float]:
    record = result.record
    counts: dict[str, float] = {
        "model_calls": len(record.model_calls),
        "tokens": sum(call.input_tokens + call.output_tokens for call in record.model_calls),
        "cost_usd": sum(float(call.cost_usd) for call in record.model_calls),
        "retry_cost_usd": sum(float(call.cost_usd) for call in record.model_calls if call.error),
        **Counter(f"calls:{call.tool}" for call in record.calls for each in call.attempts if each.dispatched),
        **{name: count for verdict in result.verdicts for name, count in verdict.counts},
    }
    return {name: count for name, count in counts.items() if count}


def slices_of(scenario: Scenario) -> frozenset[str]:
    own = {"risk": scenario.risk, "category": scenario.category, "split": scenario.split}
    named = [*own.items(), *(("tag", tag) for tag in scenario.tags)]
    return frozenset(f"{name}={value}" for name, value in named if value)


def by_scenario(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    """Sorted by id, so that no figure depends on the order in which trials ended."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.scenario].append(sample)
    return dict(sorted(groups.items()))
