"""Runs one scenario once, on the production loop and gateways, in this process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypedDict, Unpack

from surerun_harness import sweep
from surerun_harness.faults import FaultSpec
from surerun_harness.record import ExecutionRecord
from surerun_harness.rig import agents
from surerun_harness.rig.agents import Agent
from surerun_harness.rig.assembly import assemble
from surerun_harness.rig.recorder import Check, Recorder
from surerun_harness.rig.stage import Stage
from surerun_harness.scenario import Scenario
from surerun_harness.script import Script
from surerun_harness.suite import ScenarioLoadError, Suite
from surerun_kernel import patience, virtual_time
from surerun_tool_gateway.policy import Authorize

__all__ = ["Agent", "Check", "Options", "play", "run_trial"]


class Options(TypedDict, total=False):
    trial: int
    """Numbers a repeat, and enters its ids and its seed."""
    agent: Script | Literal["do_nothing"] | Agent | None
    """By default the scenario's script. A `live.Live` is the app's real model, and makes it mode B."""
    check: Check | None
    """Given the latest snapshot and the journal, says which invariants they violate. Any halts the trial.

    It is called after every write attempt, reconciliation, compensation and other change of the world.
    """
    faults: Sequence[FaultSpec] | None
    """In place of the scenario's. The `faults` of any record replay it."""
    bypass: Authorize | None
    """For test code: it stands in for the tool gateway's `policy.authorize`, and marks the record."""


def run_trial(suite: Suite, scenario: Scenario, **options: Unpack[Options]) -> ExecutionRecord:
    """Trials share nothing. In mode A, the same arguments give the same record.

    With a `sweep` among the faults, the record is the clean run's, and has `reruns`.
    """
    return virtual_time.run(play(suite, scenario, **options))


async def play(suite: Suite, scenario: Scenario, **options: Unpack[Options]) -> ExecutionRecord:
    """As `run_trial`, on the running event loop and in its time, so that many trials can be under way at once."""
    agent, bypass = _agent(suite, scenario, options.get("agent")), options.get("bypass")
    asked = scenario.controls.faults if (given := options.get("faults")) is None else given

    async def once(*more: FaultSpec) -> tuple[ExecutionRecord, Recorder]:
        recorder = Recorder(suite, scenario, options.get("trial", 0), [*asked, *more], options.get("check"))
        outer = patience.jitter.set(recorder.random)
        try:
            await Stage(recorder, agent, bypass).play()
        finally:
            patience.jitter.reset(outer)
        if recorder.failure:
            raise recorder.failure
        return assemble(recorder, agent, getattr(bypass, "__name__", "bypass") if bypass else ""), recorder

    record, clean = await once()
    swept = [fault for spec in asked if spec.kind == "sweep" for fault in sweep.faults_at(clean.occasions, spec.tool)]
    return replace(record, reruns=tuple([(await once(fault))[0] for fault in swept])) if swept else record


def _agent(suite: Suite, scenario: Scenario, given: Script | Literal["do_nothing"] | Agent | None) -> Agent:
    setup = suite.setup(scenario)
    if isinstance(given, str):
        return agents.do_nothing(setup.manifest)
    if isinstance(given, Script):
        return agents.Scripted("script", given)
    if given:
        return given
    if setup.script is None:
        raise ScenarioLoadError(
            f"Scenario `{scenario.id}` has no script. Name one in `controls.script`, or run it on the live model."
        )
    return agents.Scripted(f"script:{setup.script}", suite.scripts[setup.script])
