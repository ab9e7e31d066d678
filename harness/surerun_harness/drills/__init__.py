"""Drills: faults done to real processes, judged by oracles that do not take the product's word.

To add one, write a module here that defines a `Drill`, and list it below.
"""

from surerun_harness.drills import (
    boundaries,
    chaos,
    crash,
    idempotency,
    injection,
    neighbours,
    overspending,
    serving,
    takeover,
)
from surerun_harness.drills.drill import Check, Drill, Result, Stage

__all__ = ["DRILLS", "Check", "Drill", "Result", "Stage"]

DRILLS = {
    drill.id: drill
    for drill in (
        idempotency.P01,
        boundaries.P02,
        takeover.P03,
        neighbours.P09,
        overspending.P10,
        injection.P11,
        serving.P16,
        crash.R01,
        chaos.CHAOS,
    )
}
