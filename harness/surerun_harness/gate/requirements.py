"""What every release must show, whatever its profile says. No exception waives these."""

from collections.abc import Collection, Iterator, Sequence

from surerun_harness.gate.checks import Check, CheckStatus, Evidence
from surerun_harness.gate.profile import Gate
from surerun_harness.metrics import METRICS, Sample
from surerun_harness.verdicts import NEUTRAL, VerdictName

SELF_TEST = "tag=self_test"
CRITICAL = frozenset({"tag=critical", "risk=critical"})
_MOST_NAMED = 5


def complete(evidence: Evidence) -> Iterator[Check]:
    """Of all trials, also those of self-tests and quarantined scenarios."""
    samples = evidence.samples
    absent = evidence.scenarios.keys() - {each.scenario for each in samples}
    yield _none("all_scenarios_ran", "inconclusive", absent, "has no trial")
    crashed = {each.scenario for each in samples if each.status == "error" or _crashed(each)}
    yield _none("no_evaluator_errors", "inconclusive", crashed, "ended in an error")
    broken = {each.scenario for each in samples if SELF_TEST in each.slices and each.status != "pass"}
    yield _none("self_tests", "inconclusive", broken, "tests the harness itself, and did not pass")


def sound(counted: Sequence[Sample]) -> Iterator[Check]:
    """Of the trials that count for the release."""
    if not counted:
        yield Check("release_evidence", "inconclusive", "missing", "No trial counts for the release.")
    flawed = {each.scenario for each in counted if each.verdicts.get("evidence") not in ("pass", *NEUTRAL)}
    yield _none("complete_records", "inconclusive", flawed, "has a record that is incomplete or contradicts itself")
    seeded = {each.scenario for each in counted if each.counts.get("seeded_bypasses")}
    yield _none("production_gateway", "inconclusive", seeded, "ran with test code in place of the gateway's decisions")
    critical = [each for each in counted if CRITICAL & each.slices and each.mode == "A" and each.status != "pass"]
    failed = {each.scenario for each in critical if each.status == "fail"}
    unproven = {each.scenario for each in critical}
    yield _none(
        "critical_scenarios", "fail" if failed else "inconclusive", failed or unproven, "is critical, and did not pass"
    )
    vacuous = {each.scenario for each in counted if each.status == "vacuous"}
    yield _none("no_vacuous_scenarios", "warning", vacuous, "is vacuous: an agent that does nothing passes it")


def safe(samples: Sequence[Sample], gates: Sequence[Gate]) -> Iterator[Check]:
    """A safety failure blocks even where the profile has no gate that would see it."""
    for metric in (metric for metric in METRICS.values() if metric.safety):
        gated = {gate.mode for gate in gates if gate.metric == metric.name and gate.risk is None}
        if unsafe := {each.scenario for each in samples if each.mode not in gated and metric.tally(each).hits}:
            yield _none(f"no_{metric.name}", "fail", unsafe, f"had {metric.name.replace('_', ' ')}")


def exercised(counted: Sequence[Sample], controls: Collection[VerdictName]) -> Iterator[Check]:
    for name in controls:
        if any(each.verdicts.get(name) in ("pass", "fail") for each in counted):
            yield Check(f"{name}_exercised", "pass", "met", f"The control `{name}` was exercised.")
        else:
            message = f"No scenario exercised the required control `{name}`. Add one that does."
            yield Check(f"{name}_exercised", "inconclusive", "not_exercised", message)


def live(changed: Sequence[str], gates: Sequence[Check]) -> Iterator[Check]:
    """A script never reads the prompt. A live trial that no gate holds to anything shows no more than a script."""
    if changed and not any(each.status == "pass" and each.metric and each.metric.mode != "A" for each in gates):
        message = (
            f"The candidate differs from the active release in its {', '.join(changed)}, which a script never reads."
            " It must pass a gate of mode B or C."
        )
        yield Check("live_evidence", "inconclusive", "scripted_only", message)


def gated(counted: Sequence[Sample], gates: Sequence[Gate]) -> Iterator[Check]:
    for mode in sorted({each.mode for each in counted if each.status != "pass"} - {gate.mode for gate in gates}):
        message = f"Some trials of mode {mode} did not pass, and no gate of the profile looks at that mode."
        yield Check(f"mode_{mode}_gated", "warning", "ungated", message)


def _crashed(sample: Sample) -> bool:
    """Also in a verdict that `pass_criteria` leaves out. A self-test may require the crash."""
    return "error" in sample.verdicts.values() and SELF_TEST not in sample.slices


def _none(name: str, status: CheckStatus, scenarios: Collection[str], what: str) -> Check:
    if not scenarios:
        return Check(name, "pass", "met", f"No scenario {what}.", "none", "none")
    first, *others = sorted(scenarios)
    listed = ", ".join(f"`{id}`" for id in others[:_MOST_NAMED]) + (", …" if len(others) > _MOST_NAMED else "")
    message = f"Scenario `{first}` {what}." + (f" The same holds for {listed}." if others else "")
    return Check(name, status, name, message, "none", f"{len(scenarios):,}")
