"""From evidence to a decision. Every rule is a pure function that gives `Check`s, and the worst check decides.

| Module | Rules |
|---|---|
| `thresholds` | a profile's gates, each on one metric |
| `requirements` | what every release must show, whatever its profile says |
| `baselines` | what may be compared with what |
| `waivers` | exceptions and quarantine |
| `decision` | all of them together |
"""

from surerun_harness.gate.checks import Check, Decision, Evidence
from surerun_harness.gate.decision import decide, run_checks
from surerun_harness.gate.profile import Gate, Profile, default_profile, load_profile, parse_profile

__all__ = [
    "Check",
    "Decision",
    "Evidence",
    "Gate",
    "Profile",
    "decide",
    "default_profile",
    "load_profile",
    "parse_profile",
    "run_checks",
]
