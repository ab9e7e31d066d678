"""Many workflows at once, with every one of them judged.

    report = run_load(suite, load_profile("load.yaml"), "A1")

| Module | Job |
|---|---|
| `profile`, `presets` | what a user writes, and the stages that it stands for |
| `mix` | which scenario comes next |
| `generator` | arrivals, admission and the queue |
| `rig`, `stack` | the two targets: this process, and a stack that the user names |
| `report` | counts, latency, cost, goals and capacity |
"""

from surerun_harness.load.profile import Label, LoadProfile, load_profile
from surerun_harness.load.report import LoadReport
from surerun_harness.load.running import run_load

__all__ = ["Label", "LoadProfile", "LoadReport", "load_profile", "run_load"]
