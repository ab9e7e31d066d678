"""Runs one scenario once, on the production loop and gateways, in this process."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from surerun_harness.faults import FaultSpec
from surerun_harness.record import ExecutionRecord, JournalEntry, StateSnapshot
from surerun_harness.scenario import Scenario
from surerun_harness.script import Script
from surerun_harness.suite import Suite

Check = Callable[[StateSnapshot, Sequence[JournalEntry]], Sequence[str]]
"""Gives the invariants that the state and the journal so far violate. Any halts the trial, and undoes nothing.

It is called after every write attempt, reconciliation, compensation and other change of the world.
"""


def run_trial(
    suite: Suite,
    scenario: Scenario,
    *,
    trial: int = 0,
    agent: "Script | Literal['do_nothing'] | Any | None" = None,
    check: Check | None = None,
    faults: Sequence[FaultSpec] | None = None,
    bypass: Any = None,
) -> ExecutionRecord:
    """Trials share nothing. In mode A, the same arguments give the same record.

    `trial` numbers a repeat, and enters its ids and its seed. `agent` is by default the scenario's script;
    `"do_nothing"` answers at once without a call, and a `live.Live` is the app's real model (mode B). `faults` replaces
    the scenario's, to replay one of a sweep. With a `sweep` among them, the record is the clean run's, and has
    `reruns`. `bypass` is for test code: it replaces the tool gateway's `policy.authorize`, and marks the record.

    `await play(...)` takes the same arguments, for many trials on one event loop, whether virtual or real.
    """
    raise NotImplementedError
