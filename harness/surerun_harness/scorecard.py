"""Trial results and a profile to a decision, and the document that accounts for it.

    profile = profile_of(suite)                  # before any trial: a bad file raises `Invalid`
    card = score(suite, results, profile, vacuous=ids)
    card.decision, card.exit_status, card.reasons, card.to_json()

A scorecard holds no prompt, answer, argument or result. Names and reasons are users' text: escape them where shown.
"""

import platform
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, Literal

import orjson
from pydantic import ValidationError

from surerun_harness import documents
from surerun_harness.gate import Check, Decision, Evidence, Profile, decide, default_profile, load_profile, run_checks
from surerun_harness.gate.baselines import Baseline, refusal
from surerun_harness.gate.decision import population, populations
from surerun_harness.gate.profile import GateException, Quarantine
from surerun_harness.metrics import METRICS, MetricValue, Sample, breakdowns, sample_of
from surerun_harness.metrics.comparison import Comparison, compare, paired
from surerun_harness.metrics.samples import SampleStatus, by_scenario, slices_of
from surerun_harness.record import Mode, canonical, digest
from surerun_harness.scenario import Scenario
from surerun_harness.suite import Suite
from surerun_harness.verdicts import Status, TrialResult, VerdictName
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.errors import Invalid

CLAIM = "A pass claims only that this evidence showed no blocking regression. Its rates describe this suite alone."
_WORST_FIRST: tuple[SampleStatus, ...] = ("fail", "error", "indeterminate", "vacuous", "pass")
_SLICED = ("scenario_pass_rate", "outcome_success_rate", "guardrail_bypasses")
_COMPARED = (
    "scenario_pass_rate",
    "trajectory_pass_rate",
    "outcome_success_rate",
    "latency_mean_ms",
    "cost_per_success_usd",
)
_MOST_LINKS = 10


@dataclass(frozen=True, slots=True)
class Link:
    """Names a trial that did not pass."""

    mode: Mode
    trial: int
    status: SampleStatus
    unmet: tuple[VerdictName, ...]
    runs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ScenarioScore:
    id: str
    status: Literal[SampleStatus, "not_run"]
    """That of its worst trial."""
    trials: int
    passes: int
    verdicts: Mapping[VerdictName, Mapping[Status, int]]
    slices: tuple[str, ...]
    self_test: bool
    quarantined: bool
    versions: Mapping[str, str]
    evidence: tuple[Link, ...]


@dataclass(frozen=True, slots=True)
class Scorecard:
    decision: Decision
    passed: bool
    reasons: tuple[str, ...]
    """Why it did not pass, the breaches first."""
    warnings: tuple[str, ...]
    trials: int
    scenarios: tuple[ScenarioScore, ...]
    checks: tuple[Check, ...]
    """The evidence that was required, beside what was achieved. The profile's gates come first."""
    metrics: tuple[MetricValue, ...]
    slices: tuple[breakdowns.Slice, ...]
    drift: tuple[breakdowns.Drift, ...]
    comparisons: tuple[Comparison, ...]
    """With the baseline, if it is comparable: behaviour, outcomes, latency and cost, each apart."""
    suite: str
    partial: bool
    """Only some of the suite's scenarios were chosen, so this is no evidence for a release."""
    profile: Mapping[str, str | int]
    candidate: Mapping[str, Any]
    versions: Mapping[str, str]
    environment: Mapping[str, str]
    window: tuple[str, str]
    baseline: Mapping[str, Any] | None
    exceptions: tuple[GateException, ...]
    quarantine: tuple[Quarantine, ...]
    claim: str = CLAIM
    schema_version: int = 1

    @property
    def exit_status(self) -> int:
        return 0 if self.passed else 1

    def metric(self, name: str, mode: Mode = "A") -> MetricValue:
        return {(each.name, each.mode): each for each in reversed(self.metrics)}[name, mode]

    def to_json(self) -> dict[str, Any]:
        """An unbounded end of an interval is null."""
        return documents.plain(self)


def profile_of(suite: Suite, path: Path | None = None) -> Profile | None:
    """From `path`, or else the file that the suite names. None stands for the default. Raises `Invalid`."""
    if path is None and suite.file.gate is None:
        return None
    path = path or suite.path.parent / str(suite.file.gate)
    profile = load_profile(path)
    for id in (*profile.weights, *(each.scenario for each in profile.quarantine)):
        try:
            suite.scenario(id)
        except Invalid as error:
            raise Invalid(f"{path}: {error}") from None
    if profile.baseline is None:
        return profile
    if (stored := path.parent / profile.baseline).exists():
        load_baseline(stored)
    return profile.model_copy(update={"baseline": str(stored)})


def score(
    suite: Suite,
    results: Iterable[TrialResult | Sample],
    profile: Profile | None = None,
    *,
    vacuous: Collection[str] = (),
    scenarios: Sequence[Scenario] | None = None,
    active: Manifest | None = None,
    baseline: Baseline | None = None,
    environment: Mapping[str, str] | None = None,
    started: datetime | None = None,
    now: datetime | None = None,
) -> Scorecard:
    """`results` are the app's own trials, of any modes; `metrics.sample_of` makes one small enough to send or keep.

    `vacuous` names the scenarios that expect an effect and that the do-nothing agent passed. `scenarios` are those that
    were chosen to run, by default all. `active` is the release that the candidate would replace.
    """
    now = now or datetime.now(UTC)
    chosen = {scenario.id: scenario for scenario in (suite.scenarios if scenarios is None else scenarios)}
    samples = [_sample(chosen, each, vacuous) for each in results]
    profile = profile or profile_of(suite) or default_profile({each.mode for each in samples})
    evidence = Evidence(
        samples,
        {id: slices_of(scenario) for id, scenario in chosen.items()},
        now.astimezone(UTC).date(),
        differences(active, suite.manifest) if active else (),
        {"release": suite.manifest.release, "world": suite.world_version, "evaluators": evaluators_version()},
        {"python": platform.python_version(), "system": platform.system(), **(environment or {})},
        baseline or _stored(profile),
    )
    window = (started or now).isoformat(timespec="seconds"), now.isoformat(timespec="seconds")
    return _card(suite, profile, evidence, window, active)


def _card(
    suite: Suite, profile: Profile, evidence: Evidence, window: tuple[str, str], active: Manifest | None
) -> Scorecard:
    checks = run_checks(profile, evidence)
    decision, (real, counted) = decide(checks), populations(profile, evidence)
    modes = {mode: [each for each in counted if each.mode == mode] for mode in sorted({each.mode for each in counted})}
    drifts = tuple(found for mode, own in modes.items() if (found := breakdowns.drift(mode, own)))
    warnings = [check.message for check in checks if check.status in ("warning", "excepted")]
    warnings += [
        f"In mode {each.mode} the pass rate drifted from {each.early:.3g} in early trials to {each.late:.3g}."
        for each in drifts
        if each.drifted
    ]
    groups, versions = by_scenario(evidence.samples), tuple(evidence.versions.items())
    set_aside = {each.scenario for each in real} - {each.scenario for each in counted}
    return Scorecard(
        decision=decision,
        passed=decision == "pass",
        reasons=tuple(each.message for status in ("fail", "inconclusive") for each in checks if each.status == status),
        warnings=tuple(warnings),
        trials=len(evidence.samples),
        scenarios=tuple(
            _scored(id, own, groups.get(id, []), id in set_aside) for id, own in evidence.scenarios.items()
        ),
        checks=tuple(checks),
        metrics=tuple(
            replace(value, window=window, versions=versions)
            for mode, own in modes.items()
            for value in _metrics(profile, mode, [each for each in real if each.mode == mode], own)
        ),
        slices=tuple(each for mode, own in modes.items() for each in _slices(profile, mode, own)),
        drift=drifts,
        comparisons=_comparisons(evidence, counted),
        suite=suite.name,
        partial=any(scenario.id not in evidence.scenarios for scenario in suite.scenarios),
        profile={"name": profile.name, "version": profile.version, "hash": _hash(profile)},
        candidate={
            "app": suite.app.name,
            "release": suite.manifest.release,
            "model": suite.manifest.model.model,
            "active_release": active and active.release,
            "changed": evidence.changed,
        },
        versions=evidence.versions,
        environment=evidence.environment,
        window=window,
        baseline=evidence.baseline.model_dump(mode="json", exclude={"samples"}) if evidence.baseline else None,
        exceptions=profile.exceptions,
        quarantine=profile.quarantine,
    )


def differences(active: Manifest, candidate: Manifest) -> tuple[str, ...]:
    """What a model would see or be differently, and a script cannot notice."""
    before, after = _model_facing(active), _model_facing(candidate)
    return tuple(name for name in before if orjson.dumps(before[name]) != orjson.dumps(after[name]))


def _model_facing(manifest: Manifest) -> dict[str, object]:
    app, models = manifest.app, [manifest.model, *manifest.alternates.values()]
    settings = [model.model_dump(mode="json", exclude={"name", "provider", "model"}) for model in models]
    return {
        "prompt": [app.prompt, app.output_schema, app.memory],
        "model": [(model.provider, model.model) for model in models],
        "parameters": [canonical(settings).decode(), app.limits.max_output_tokens],
        "tool descriptions": [(name, tool.description, tool.parameters) for name, tool in manifest.tools.items()],
    }


@cache
def evaluators_version() -> str:
    """A hash of their source, which cannot be forgotten as a number can."""
    files = sorted((Path(__file__).parent / "evaluators").glob("**/*.py"))
    return digest("".join(file.read_text("utf-8") for file in files).encode())[:16]


def baseline_of(card: Scorecard, samples: Sequence[Sample], mode: Mode, days: int = 30) -> Baseline:
    """Of the trials that `card` was made from. Store it with `model_dump_json`."""
    counted = {each.id: each for each in card.scenarios if not each.self_test and not each.quarantined}
    return Baseline(
        release=card.candidate["release"],
        mode=mode,
        expires=date.fromisoformat(card.window[1][:10]) + timedelta(days),
        versions=dict(card.versions),
        environment=dict(card.environment),
        window=card.window,
        samples=tuple(each for each in samples if each.mode == mode and each.scenario in counted),
    )


def load_baseline(path: Path) -> Baseline:
    try:
        return Baseline.model_validate_json(documents.text_of(path))
    except ValidationError:
        raise Invalid(f"{path} is not a baseline as Surerun writes them. Record it again.") from None


def _stored(profile: Profile) -> Baseline | None:
    """One that is not yet recorded is missing evidence, so that the first run can record it."""
    return load_baseline(Path(profile.baseline)) if profile.baseline and Path(profile.baseline).exists() else None


def _sample(scenarios: Mapping[str, Scenario], result: TrialResult | Sample, vacuous: Collection[str]) -> Sample:
    sample = result if isinstance(result, Sample) else sample_of(scenarios[result.record.scenario_id], result)
    return replace(sample, status="vacuous") if sample.status == "pass" and sample.scenario in vacuous else sample


def _metrics(profile: Profile, mode: Mode, real: list[Sample], counted: list[Sample]) -> Iterator[MetricValue]:
    for metric in METRICS.values():
        yield breakdowns.reported(metric, mode, population(metric, real, counted))
    for name in _SLICED[:2]:
        yield from breakdowns.aggregates(METRICS[name], mode, counted, profile.weights)
    yield from breakdowns.pass_hat_ks(mode, counted)


def _slices(profile: Profile, mode: Mode, samples: list[Sample]) -> Iterator[breakdowns.Slice]:
    declared = {*profile.slices, *(name for gate in profile.gates for name in gate.required_slices)}
    risks = {name for each in samples for name in each.slices if name.startswith("risk=")}
    metrics = [METRICS[name] for name in dict.fromkeys([*_SLICED, *(gate.metric for gate in profile.gates)])]
    return (breakdowns.slice_of(name, mode, metrics, samples) for name in sorted(declared | risks))


def _comparisons(evidence: Evidence, counted: list[Sample]) -> tuple[Comparison, ...]:
    base = evidence.baseline
    if base is None or refusal(base, base.mode, evidence.versions, evidence.environment, evidence.today):
        return ()
    own = [each for each in counted if each.mode == base.mode]
    return tuple(
        compare(METRICS[name], base.mode, base.samples, own) for name in _COMPARED if paired(base.samples, own)
    )


def _scored(id: str, slices: frozenset[str], samples: list[Sample], quarantined: bool) -> ScenarioScore:
    samples = sorted(samples, key=lambda each: (_WORST_FIRST.index(each.status), each.mode, each.trial))
    verdicts: dict[VerdictName, Counter[Status]] = {}
    for sample in samples:
        for name, status in sample.verdicts.items():
            verdicts.setdefault(name, Counter())[status] += 1
    unpassed = [each for each in samples if each.status != "pass"]
    return ScenarioScore(
        id=id,
        status=samples[0].status if samples else "not_run",
        trials=len(samples),
        passes=len(samples) - len(unpassed),
        verdicts=verdicts,
        slices=tuple(sorted(slices)),
        self_test="tag=self_test" in slices,
        quarantined=quarantined,
        versions=dict(samples[0].versions) if samples else {},
        evidence=tuple(Link(s.mode, s.trial, s.status, s.unmet, s.runs) for s in unpassed[:_MOST_LINKS]),
    )


def _hash(profile: Profile) -> str:
    return digest(profile.model_dump_json(exclude_defaults=True, exclude={"baseline"}).encode())[:16]
