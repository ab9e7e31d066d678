"""What the gate is given, and what each of its rules says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from surerun_harness.gate.baselines import Baseline
from surerun_harness.metrics import MetricValue, Sample

Decision = Literal["pass", "fail", "inconclusive"]
CheckStatus = Literal[Decision, "warning", "skipped", "excepted"]


@dataclass(frozen=True, slots=True)
class Evidence:
    samples: Sequence[Sample]
    scenarios: Mapping[str, frozenset[str]]
    """The slices of each scenario that was to run, by its id."""
    today: date
    changed: tuple[str, ...] = ()
    """What a model would see differently than in the active release, such as `prompt`."""
    versions: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    baseline: Baseline | None = None


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: CheckStatus
    code: str
    """A bounded name for why, such as `breach` or `straddles`."""
    message: str
    required: str = ""
    achieved: str = ""
    metric: MetricValue | None = None
