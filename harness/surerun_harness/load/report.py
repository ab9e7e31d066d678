"""What became of a load. Only its holds are held to the goals, and every offered workflow is in their denominators."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import fsum
from statistics import fmean
from typing import Any, Literal

from surerun_harness import documents
from surerun_harness.load.generator import Generator, Workflow
from surerun_harness.load.profile import Goals, Label, LoadProfile, Stage
from surerun_harness.metrics import METRICS, MetricValue, Sample, measure
from surerun_harness.record import Mode

_MODES: dict[Label, Mode] = {"A1": "A", "A2": "A", "B": "B", "C": "C"}
_MEASURED = ("latency_p50_ms", "latency_p95_ms", "latency_p99_ms", "retry_amplification")
_SAFETY = tuple(metric for metric in METRICS.values() if metric.safety)


@dataclass(frozen=True, slots=True)
class Counts:
    """offered = admitted + rejected; admitted = started + dropped + queued; started = completed + the censored."""

    offered: int
    admitted: int
    rejected: int
    started: int
    dropped: int
    queued: int
    """Still waiting when the load ended."""
    completed: int
    timed_out: int
    cancelled: int
    succeeded: int
    """Completed, and passed by the evaluators. On a stack: ended with the status `succeeded`."""


@dataclass(frozen=True, slots=True)
class Cost:
    """US dollars, at the prices of the app's Model."""

    total: float
    per_success: float | None
    wasted: float
    """On workflows that did not succeed."""
    retries: float
    """On model calls that failed."""
    judge: float = 0
    """No judge runs under load."""


@dataclass(frozen=True, slots=True)
class HoldReport:
    label: Label
    level: float
    faulted: bool
    finished: bool
    seconds: float
    offered_per_second: float
    completed_per_second: float
    counts: Counts
    success_rate: float | None
    mean_in_flight: float
    utilization: float
    """Of `max_in_flight` or, in A2 and if that is more, of one core."""
    mean_ms: Mapping[str, float]
    """`queue_wait`, `critical_path` and `delivery`, which add up to the mean latency."""
    metrics: Mapping[str, MetricValue]
    calls_per_workflow: Mapping[str, float]
    cost: Cost
    unmet: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class LoadReport:
    label: Label
    passed: bool
    capacity_per_second: float | None
    capacity_status: Literal["ok", "provisional", "not_evaluated"]
    """`provisional` on a stack, where a run's status is all the evidence there is."""
    stopped: str
    counts: Counts
    peak_in_flight: int
    peak_queued: int
    safety_failures: Mapping[str, float]
    """In any stage."""
    failures: Mapping[str, int]
    """How often each scenario did not pass, by its id and the verdicts that it missed."""
    holds: tuple[HoldReport, ...]
    cost: Cost
    seconds: Mapping[str, float | None]
    """`logical` (of A1 alone), `wall` and `cpu`."""
    versions: Mapping[str, str]
    profile: LoadProfile

    def to_json(self) -> dict[str, Any]:
        return documents.plain(self)


def report_of(
    load: Generator,
    profile: LoadProfile,
    label: Label,
    seconds: Mapping[str, float | None],
    versions: Mapping[str, str],
    spent: float | None,
) -> LoadReport:
    """`spent` is a live target's own account, which also has the workflows that left no record."""
    holds = tuple(_hold(load, stage, profile, label) for stage in profile.stages() if stage.name == "hold")
    samples = [each.sample for each in load.workflows if each.sample]
    unsafe = {metric.name: hits for metric in _SAFETY if (hits := sum(metric.tally(each).hits for each in samples))}
    capacity = None if unsafe else _capacity(holds)
    return LoadReport(
        label=label,
        passed=capacity is not None and not load.stopped,
        capacity_per_second=capacity,
        capacity_status="not_evaluated" if capacity is None else "provisional" if label == "C" else "ok",
        stopped=load.stopped,
        counts=_counts(load.workflows),
        peak_in_flight=load.peak_in_flight,
        peak_queued=load.peak_queued,
        safety_failures=unsafe,
        failures=Counter(f"{s.scenario}: {', '.join(s.unmet) or s.status}" for s in samples if not _good(s)),
        holds=holds,
        cost=_cost(load.workflows, spent),
        seconds=seconds,
        versions=versions,
        profile=profile,
    )


def _capacity(holds: Sequence[HoldReport]) -> float | None:
    """A level counts only if every hold without faults at or below it met the goals, the later ones too."""
    clean = [hold for hold in holds if not hold.faulted]
    sustained = [hold for hold in clean if not any(each.unmet for each in clean if each.level <= hold.level)]
    return max((hold.offered_per_second for hold in sustained), default=None)


def _good(sample: Sample) -> bool:
    return sample.status == ("indeterminate" if sample.mode == "C" else "pass")


def _succeeded(workflow: Workflow) -> bool:
    return workflow.fate == "completed" and workflow.sample is not None and _good(workflow.sample)


def _counts(workflows: Sequence[Workflow]) -> Counts:
    fates = Counter(each.fate for each in workflows)
    return Counts(
        offered=len(workflows),
        admitted=len(workflows) - fates["rejected"],
        started=sum(each.started is not None for each in workflows),
        succeeded=sum(map(_succeeded, workflows)),
        **{fate: fates[fate] for fate in ("rejected", "dropped", "queued", "completed", "timed_out", "cancelled")},
    )


def _cost(workflows: Sequence[Workflow], spent: float | None = None) -> Cost:
    def total(name: str, among: Sequence[Workflow]) -> float:
        return fsum(each.sample.counts.get(name, 0) for each in among if each.sample)

    good = list(filter(_succeeded, workflows))
    whole = total("cost_usd", workflows) if spent is None else spent
    wasted = max(round(whole - total("cost_usd", good), 12), 0)
    return Cost(whole, whole / len(good) if good else None, wasted, total("retry_cost_usd", workflows))


def _hold(load: Generator, stage: Stage, profile: LoadProfile, label: Label) -> HoldReport:
    own = [each for each in load.workflows if each.stage == stage]
    spans = [
        (each, each.started, each.ended)
        for each in load.workflows
        if each.started is not None and each.ended is not None
    ]
    in_flight = fsum(max(min(end, stage.end) - max(start, stage.start), 0) for _, start, end in spans) / stage.seconds
    core = (own[-1].cpu - own[0].cpu) / stage.seconds if own and label == "A2" else 0
    counts, timed = _counts(own), list(_timed(own, _MODES[label]))
    judged = [each.sample for each in own if each.sample]
    calls = Counter[str]()
    for sample in judged:
        calls.update({name: int(n) for name, n in sample.counts.items() if name.startswith(("calls:", "model_calls"))})
    hold = HoldReport(
        label=label,
        level=stage.last_level,
        faulted=bool(stage.faults),
        finished=not load.stopped or any(each.offered >= stage.end for each in load.workflows),
        seconds=stage.seconds,
        offered_per_second=len(own) / stage.seconds,
        completed_per_second=sum(w.fate == "completed" and stage.start <= end < stage.end for w, _, end in spans)
        / stage.seconds,
        counts=counts,
        success_rate=counts.succeeded / counts.offered if own else None,
        mean_in_flight=in_flight,
        utilization=max(in_flight / profile.max_in_flight, core),
        mean_ms=_means([span for span in spans if span[0].stage == stage]),
        metrics={name: replace(measure(METRICS[name], _MODES[label], timed), label=label) for name in _MEASURED},
        calls_per_workflow={
            name.replace("calls:", "tool:").replace("model_calls", "model"): n / len(judged)
            for name, n in sorted(calls.items())
        },
        cost=_cost(own),
    )
    return replace(hold, unmet=tuple(_unmet(hold, profile.goals)))


def _timed(workflows: Sequence[Workflow], mode: Mode) -> Iterator[Sample]:
    """Those that started, with the latency that their caller saw."""
    for each in workflows:
        if each.started is not None and each.ended is not None:
            sample = each.sample or Sample(each.job.scenario.id, each.number, mode, "indeterminate")
            yield replace(sample, latency_ms=(each.ended - each.offered) * 1000, censored=each.fate != "completed")


def _means(spans: Sequence[tuple[Workflow, float, float]]) -> dict[str, float]:
    parts = []
    for workflow, started, ended in spans:
        held = (ended - started) * 1000
        path = min(workflow.sample.latency_ms, held) if workflow.sample else held
        parts.append((max(started - workflow.offered, 0) * 1000, path, held - path))
    return dict(zip(("queue_wait", "critical_path", "delivery"), map(fmean, zip(*parts, strict=True)), strict=False))


def _unmet(hold: HoldReport, goals: Goals) -> Iterator[str]:
    """A goal that could not be measured is not met."""
    counts, p95, cost = hold.counts, hold.metrics["latency_p95_ms"].interval, hold.cost.per_success
    met = {
        "finished": hold.finished,
        "success_rate": hold.success_rate is not None and hold.success_rate >= goals.success_rate,
        "timeout_rate": counts.timed_out <= goals.timeout_rate * counts.offered,
        "latency_p95_ms": goals.latency_p95_ms is None or (p95 is not None and p95.high <= goals.latency_p95_ms),
        "queue_wait_ms": hold.mean_ms.get("queue_wait", 0) <= goals.queue_wait_ms,
        "cost_per_success_usd": goals.cost_per_success_usd is None
        or (cost is not None and cost <= goals.cost_per_success_usd),
        "headroom": hold.utilization <= 1 - goals.headroom + 1e-9,
    }
    return (name for name, held in met.items() if not held)
