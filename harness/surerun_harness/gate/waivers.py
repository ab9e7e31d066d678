"""Exceptions and quarantine. Both stay visible, both run out, and neither outlives its date quietly."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta

from surerun_harness.gate.checks import Check, Evidence
from surerun_harness.gate.profile import QUARANTINE, GateException, Profile, Quarantine
from surerun_harness.gate.requirements import CRITICAL

LONGEST_QUARANTINE = timedelta(days=30)


def waived(check: Check, exceptions: Sequence[GateException], today: date) -> Check:
    """The figure stays as it was measured."""
    granted = _granted(check.name, exceptions, today)
    if granted is None or check.status not in ("fail", "inconclusive"):
        return check
    note = f" Excepted until {granted.expiry} by {granted.approver}: {granted.reason}"
    return replace(check, status="excepted", message=check.message + note)


def expired(exceptions: Sequence[GateException], today: date) -> Iterator[Check]:
    for each in exceptions:
        if today > each.expiry:
            message = f"The exception for {each.gate} expired on {each.expiry}. {each.owner} must remove or renew it."
            yield Check(f"exception:{each.gate}", "inconclusive", "exception_expired", message)


def quarantined(profile: Profile, evidence: Evidence) -> set[str]:
    return {each.scenario for each in profile.quarantine if not _flaw(each, profile, evidence)}


def quarantine_checks(profile: Profile, evidence: Evidence) -> Iterator[Check]:
    for each in profile.quarantine:
        name = QUARANTINE + each.scenario
        if flaw := _flaw(each, profile, evidence):
            yield Check(name, "inconclusive", "quarantine_invalid", f"The quarantine of `{each.scenario}` {flaw}.")
        else:
            message = f"Scenario `{each.scenario}` is quarantined until {each.deadline}, and owned by {each.owner}."
            yield Check(name, "warning", "quarantined", message)


def _flaw(quarantine: Quarantine, profile: Profile, evidence: Evidence) -> str:
    name, today = QUARANTINE + quarantine.scenario, evidence.today
    if today > quarantine.deadline:
        return f"ended on {quarantine.deadline}. {quarantine.owner} must fix the scenario and remove the entry"
    if quarantine.deadline > today + LONGEST_QUARANTINE:
        return f"lasts more than {LONGEST_QUARANTINE.days} days. Set an earlier deadline"
    critical = CRITICAL & evidence.scenarios.get(quarantine.scenario, frozenset())
    if critical and not _granted(name, profile.exceptions, today):
        return f"needs an exception with `gate: {name}`, since the scenario is critical"
    return ""


def _granted(name: str, exceptions: Sequence[GateException], today: date) -> GateException | None:
    return next((each for each in exceptions if each.gate == name and today <= each.expiry), None)
