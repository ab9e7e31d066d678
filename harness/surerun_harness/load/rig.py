"""The target of A1, A2 and B: the production cores in this process, with every trial judged as it ends."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from surerun_harness import evaluators
from surerun_harness.faults import FaultSpec
from surerun_harness.load.generator import Ended
from surerun_harness.load.mix import Job
from surerun_harness.load.profile import Label, LoadProfile
from surerun_harness.metrics import sample_of
from surerun_harness.scenario import Latency, Scenario
from surerun_harness.suite import Suite
from surerun_harness.trial import Agent, play


class Rig:
    """Each workflow has a world of its own, so workflows contend for places and for the core, and never for data."""

    def __init__(self, suite: Suite, profile: LoadProfile, label: Label, agent: Agent | None = None) -> None:
        self._suite, self._profile, self._label, self._agent = suite, profile, label, agent
        self._variants: dict[tuple[str, str | None, str | None], Scenario] = {}

    async def __call__(self, job: Job, number: int, faults: Sequence[FaultSpec]) -> Ended:
        if (key := (job.scenario.id, job.tenant, job.account)) not in self._variants:
            self._variants[key] = self._variant(job)
        scenario = self._variants[key]
        check, armed = evaluators.invariants(scenario), [*scenario.controls.faults, *faults]
        record = await play(self._suite, scenario, trial=number, agent=self._agent, check=check, faults=armed)
        at = asyncio.get_running_loop().time()
        sample = sample_of(scenario, evaluators.evaluate(self._suite, scenario, record))
        # A scenario that expects to run out of time has not timed out on anybody.
        late = record.termination_reason in ("time_budget", "watchdog") and sample.status != "pass"
        sample = replace(sample, scenario=job.scenario.id, censored=late, versions=(), runs=())
        return Ended("timed_out" if late else "completed", sample, at)

    def _variant(self, job: Job) -> Scenario:
        """It has an id of its own, by which the suite remembers its setup."""
        scenario, controls, trusted = job.scenario, job.scenario.controls, job.scenario.trusted_environment
        deadline = min(controls.runtime_budgets.wall_clock_ms, round(self._profile.timeout * 1000))
        simulated = self._profile.latency if controls.latency == Latency() else controls.latency
        changes = {
            "script": self._suite.script_of(scenario),
            "faults": tuple(fault for fault in controls.faults if fault.kind != "sweep"),
            "runtime_budgets": controls.runtime_budgets.model_copy(update={"wall_clock_ms": deadline}),
            "latency": {"A1": simulated, "A2": Latency()}.get(self._label, controls.latency),
        }
        who = {name: value for name, value in (("tenant", job.tenant), ("subject", job.account)) if value}
        return scenario.model_copy(
            update={
                "id": f"{scenario.id}:{len(self._variants)}" if who else scenario.id,
                "controls": controls.model_copy(update=changes),
                "trusted_environment": trusted.model_copy(
                    update={"principal": trusted.principal.model_copy(update=who)}
                ),
            }
        )
