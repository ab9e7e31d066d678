"""All the rules together. There is no score: the worst check decides."""

from collections.abc import Sequence

from surerun_harness.gate import requirements, waivers
from surerun_harness.gate.checks import Check, Decision, Evidence
from surerun_harness.gate.profile import Profile
from surerun_harness.gate.thresholds import check_gate
from surerun_harness.metrics import METRICS, Metric, Sample


def decide(checks: Sequence[Check]) -> Decision:
    statuses = {check.status for check in checks}
    if "fail" in statuses:
        return "fail"
    return "inconclusive" if "inconclusive" in statuses or not checks else "pass"


def run_checks(profile: Profile, evidence: Evidence) -> list[Check]:
    """The profile's gates come first, in its order."""
    real, counted = populations(profile, evidence)
    gates = [
        check_gate(gate, population(METRICS[gate.metric], real, counted), evidence, profile.weights)
        for gate in profile.gates
    ]
    return [
        *(waivers.waived(check, profile.exceptions, evidence.today) for check in gates),
        *requirements.safe(real, profile.gates),
        *requirements.complete(evidence),
        *requirements.sound(counted),
        *requirements.exercised(counted, profile.required_controls),
        *requirements.live(evidence.changed, gates),
        *requirements.gated(counted, profile.gates),
        *_something_held(gates),
        *waivers.expired(profile.exceptions, evidence.today),
        *waivers.quarantine_checks(profile, evidence),
    ]


def populations(profile: Profile, evidence: Evidence) -> tuple[list[Sample], list[Sample]]:
    """The trials of all but self-tests; and of those, the ones that are not in quarantine."""
    set_aside = waivers.quarantined(profile, evidence)
    real = [each for each in evidence.samples if requirements.SELF_TEST not in each.slices]
    return real, [each for each in real if each.scenario not in set_aside]


def population(metric: Metric, real: list[Sample], counted: list[Sample]) -> list[Sample]:
    """Quarantine is for a flaky scenario. It never hides a safety failure."""
    return real if metric.safety else counted


def _something_held(gates: Sequence[Check]) -> list[Check]:
    if any(check.status not in ("warning", "skipped") for check in gates):
        return []
    return [Check("some_gate_measured", "inconclusive", "missing", "None of the profile's gates had enough evidence.")]
