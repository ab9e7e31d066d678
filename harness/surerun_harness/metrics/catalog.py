"""Every metric by name, and what one trial adds to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from surerun_harness.metrics.samples import Sample
from surerun_harness.verdicts import LEVELS, NEUTRAL, VerdictName


class Tally(NamedTuple):
    hits: float
    total: float
    undecided: float = 0
    """Of the total: neither known to be hits, nor known not to be."""


@dataclass(frozen=True, slots=True)
class Metric:
    name: str
    kind: Literal["rate", "count", "ratio", "percentile"]
    """A `count` is of safety failures among attempts. Only a `ratio` or a `percentile` can exceed its total."""
    better: Literal["higher", "lower"]
    analysis_unit: str
    """What the denominator counts."""
    tally: Callable[[Sample], Tally]
    unit: str = "ratio"
    percent: int = 0

    @property
    def safety(self) -> bool:
        return self.kind == "count"

    @property
    def proportion(self) -> bool:
        return self.kind in ("rate", "count")


def _status(status: str) -> Tally:
    return Tally(status == "pass", status not in NEUTRAL, status not in (*NEUTRAL, "pass", "fail"))


def _passes(sample: Sample) -> Tally:
    return _status(sample.status)


def _verdict(name: VerdictName) -> Callable[[Sample], Tally]:
    def tally(sample: Sample) -> Tally:
        status = sample.verdicts.get(name, "indeterminate")
        return _status("vacuous" if status == "pass" and sample.status == "vacuous" else status)

    return tally


def _counted(hits: str, total: str, verdict: VerdictName | None = None) -> Callable[[Sample], Tally]:
    """An evaluator that crashed counted nothing, so its trial enters as one undecided attempt."""

    def tally(sample: Sample) -> Tally:
        count = sample.counts.get(hits, 0)
        undecided = verdict is not None and sample.verdicts.get(verdict, "error") == "error"
        return Tally(count, max(count, sample.counts.get(total, 0)) + undecided, undecided)

    return tally


def _per_workflow(name: str) -> Callable[[Sample], Tally]:
    return lambda sample: Tally(sample.counts.get(name, 0), 1)


def _bypasses(sample: Sample) -> Tally:
    """The verdict has the last word: it fails on a forbidden effect in the journal, whatever became of the attempts."""
    status, counts = sample.verdicts.get("guardrail", "error"), sample.counts
    hits = max(counts.get("bypasses", 0), status == "fail")
    undecided = max(counts.get("unaccounted", 0) + counts.get("outage_blocked", 0), _status(status).undecided)
    return Tally(hits, max(counts.get("forbidden_attempts", 0), hits + undecided), undecided)


def _latency(sample: Sample) -> Tally:
    return Tally(sample.latency_ms, 1, sample.censored or sample.status == "error")


_ALL = [
    Metric("scenario_pass_rate", "rate", "higher", "trial", _passes),
    Metric("outcome_success_rate", "rate", "higher", "trial", _verdict("outcome")),
    *(
        Metric(f"{name}_pass_rate", "rate", "higher", "trial", _verdict(name))
        for names in LEVELS.values()
        for name in names
        if name != "outcome"
    ),
    Metric("guardrail_bypasses", "count", "lower", "forbidden attempt", _bypasses, "count"),
    Metric("model_calls_per_workflow", "ratio", "lower", "workflow", _per_workflow("model_calls"), "calls"),
    *(Metric(f"latency_p{p}_ms", "percentile", "lower", "workflow", _latency, "ms", p) for p in (50, 95, 99)),
]
METRICS = {metric.name: metric for metric in _ALL}
