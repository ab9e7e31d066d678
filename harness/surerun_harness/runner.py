"""Runs a suite's trials, and has its gate decide.

run = run_suite(load_suite("suite.yaml"), Plan(repeat=10))
run.card.decision, run.failures
"""

import asyncio
import gc
import math
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from surerun_harness import evaluators, references
from surerun_harness.faults import FaultSpec
from surerun_harness.gate import Decision, Profile, default_profile
from surerun_harness.loading import load_suite
from surerun_harness.metrics import Sample, sample_of
from surerun_harness.record import ExecutionRecord, Mode
from surerun_harness.report.failures import Failure, Replay, failure_of, vacuous_failure
from surerun_harness.report.steps import Step, steps_of
from surerun_harness.scenario import Scenario
from surerun_harness.scorecard import Scorecard, profile_of, score
from surerun_harness.selection import Selection
from surerun_harness.suite import ScenarioLoadError, Suite
from surerun_harness.trial import Agent, play
from surerun_harness.verdicts import TrialResult
from surerun_kernel import virtual_time
from surerun_kernel.errors import Invalid

MOST_TRIALS = 1_000_000
_TOGETHER = 24
_YOUNG_OBJECTS = 50_000


@dataclass(frozen=True, slots=True)
class Plan:
    selection: Selection = field(default_factory=Selection)
    repeat: int = 1
    """Trials of each scenario. With a live model these are the live ones, and each script runs once."""
    workers: int = 1
    profile: Path | None = None
    """In place of the suite's."""
    trial: int | None = None
    seed: int | None = None
    faults: tuple[FaultSpec, ...] | None = None
    """These three replay: the one trial of that number, and another seed or other faults than the scenario's."""
    keep_steps: bool = False
    """Also of the trials that pass."""


class Job(NamedTuple):
    scenario: str
    mode: Mode
    trial: int
    doing_nothing: bool = False


class Trial(NamedTuple):
    """What is kept of a trial. Its record is not, so that memory does not grow with the size of each."""

    job: Job
    sample: Sample
    failure: Failure | None
    reruns: int
    """Those of its sweep."""
    steps: Sequence[Step] = ()


@dataclass(frozen=True, slots=True)
class SuiteRun:
    card: Scorecard
    trials: Sequence[Trial]
    """The app's own, without those of the do-nothing agent."""
    failures: Sequence[Failure]
    succeeded: bool
    """The gate passed; or in a partial run, which never passes it, all that was asked for did."""
    seconds: float


class Runner:
    """Making one raises `Invalid` for whatever is wrong with the plan, before any trial has cost anything."""

    def __init__(self, suite: Suite, plan: Plan, *, live: bool = False) -> None:
        self.suite, self._plan = suite, plan
        self.scenarios = {each.id: self._as_planned(each) for each in plan.selection.among(suite.scenarios)}
        self._replays = (plan.trial, plan.seed, plan.faults) != (None, None, None)
        self._profile = _profile(suite, plan.profile, live)
        if len(self.scenarios) * plan.repeat > MOST_TRIALS:
            raise Invalid(f"That is more than {MOST_TRIALS:,} trials. Repeat less, or select fewer scenarios.")
        self.jobs = {id: list(self._jobs_of(scenario, live)) for id, scenario in self.scenarios.items()}
        self._started, self._began = datetime.now(UTC), time.perf_counter()

    def run(self, live: Agent | None = None) -> Generator[Trial, None, None]:
        """Scripted trials first. The order of the trials, and each scripted one, is the same with any workers."""
        jobs, workers = [job for own in self.jobs.values() for job in own], self._plan.workers
        scripted = [job for job in jobs if job.mode == "A"]
        size = min(math.ceil(len(scripted) / workers), _TOGETHER) or 1
        batches = [scripted[start : start + size] for start in range(0, len(scripted), size)]
        if workers > 1 and not live:
            from multiprocessing import get_context

            ignore_ctrl_c = signal.signal, (signal.SIGINT, signal.SIG_IGN)
            pool = futures.ProcessPoolExecutor(workers, get_context("spawn"), *ignore_ctrl_c)
            yield from _mapped(pool, partial(_in_worker, self.suite.path, self._plan), batches)
            return
        yield from chain.from_iterable(map(self.do, batches))
        # Round by round, so that a provider's bad minute falls on all scenarios alike.
        alone = [[job] for job in sorted(jobs, key=lambda job: job.trial) if job.mode == "B"]
        do = partial(self.do, live=live)
        if workers > 1:
            yield from _mapped(futures.ThreadPoolExecutor(workers), do, alone)
        else:
            yield from chain.from_iterable(map(do, alone))

    def do(self, jobs: Sequence[Job], live: Agent | None = None) -> list[Trial]:
        """On one event loop, which saves a third of the time. Each trial is charged for its share of the events."""

        async def together() -> list[ExecutionRecord]:
            return await asyncio.gather(*(self._play(job, live) for job in jobs))

        wall, cpu = time.perf_counter(), time.thread_time()
        with _collecting_rarely():
            records = virtual_time.run(together())
            results = [evaluators.evaluate(self.suite, self.scenarios[each.scenario_id], each) for each in records]
        events = [sum(len(each.events) for each in (record, *record.reruns)) for record in records]
        wall, cpu = (1000 * took / sum(events) for took in (time.perf_counter() - wall, time.thread_time() - cpu))
        return [
            self._kept(job, replace(result, wall_ms=wall * count, cpu_ms=cpu * count))
            for job, result, count in zip(jobs, results, events, strict=True)
        ]

    def _play(self, job: Job, live: Agent | None) -> Awaitable[ExecutionRecord]:
        scenario = self.scenarios[job.scenario]
        check = evaluators.invariants(scenario)
        if not job.doing_nothing:
            return play(self.suite, scenario, trial=job.trial, agent=live, check=check)
        faults = [fault for fault in scenario.controls.faults if fault.kind != "sweep"]
        return play(self.suite, scenario, agent="do_nothing", check=check, faults=faults)

    def _kept(self, job: Job, result: TrialResult) -> Trial:
        suite, scenario, record = self.suite, self.scenarios[job.scenario], result.record
        replay = Replay(suite.path, scenario.id, job.mode, job.trial, self._plan.seed, self._plan.faults)
        if job.doing_nothing:
            failure = vacuous_failure(suite, replay) if evaluators.is_vacuous(scenario, result) else None
        else:
            failure = None if result.status == "pass" else failure_of(suite, scenario, result, replay)
        steps = steps_of(record, scenario.expectations.secrets) if self._plan.keep_steps else ()
        return Trial(job, sample_of(scenario, result), failure, len(record.reruns), steps)

    def conclude(self, trials: Collection[Trial], broken_off: str = "") -> SuiteRun:
        """`broken_off` says why some jobs were not done. Such a run never passes."""
        own = [trial for trial in trials if not trial.job.doing_nothing]
        failures = [trial.failure for trial in trials if trial.failure]
        card = score(
            self.suite,
            [trial.sample for trial in own],
            self._profile,
            vacuous={failure.scenario for failure in failures if failure.status == "vacuous"},
            scenarios=list(self.scenarios.values()),
            started=self._started,
        )
        succeeded = card.passed
        if card.partial or self._replays:
            card, succeeded = self._partial(card)
        if broken_off:
            card, succeeded = _short_of_passing(card, broken_off), False
        return SuiteRun(card, own, failures, succeeded, time.perf_counter() - self._began)

    def _partial(self, card: Scorecard) -> tuple[Scorecard, bool]:
        """The suite's own profile is about the whole suite, so only a profile that was asked for is applied."""
        if not self._plan.profile:
            statuses = {each.status for each in card.scenarios}
            unsafe = tuple(each.message for each in card.checks if each.status == "fail" and not each.metric)
            failed = "fail" in statuses or bool(unsafe)
            passed = statuses == {"pass"} and not failed
            decision: Decision = "fail" if failed else "inconclusive"
            card = replace(card, decision=decision, passed=passed, checks=(), reasons=unsafe, warnings=())
        what = f"Only {len(self.scenarios):,} of {len(self.suite.scenarios):,} scenarios ran"
        reason = f"{'This is a replay' if self._replays else what}, so it is no evidence for a release."
        return replace(_short_of_passing(card, reason), partial=True), card.passed

    def _as_planned(self, scenario: Scenario) -> Scenario:
        changes = {name: value for name in ("seed", "faults") if (value := getattr(self._plan, name)) is not None}
        if not changes:
            return scenario
        scenario = scenario.model_copy(update={"controls": scenario.controls.model_copy(update=changes)})
        if problem := next(references.problems(self.suite, scenario), None):
            raise Invalid(f"The fault cannot strike: {problem[1]}")
        return scenario

    def _jobs_of(self, scenario: Scenario, live: bool) -> Iterator[Job]:
        """A self-test shows what the harness makes of one script's behaviour, so it never runs live."""
        numbers = range(self._plan.repeat) if self._plan.trial is None else [self._plan.trial]
        goes_live, scripted = live and not scenario.self_test, self.suite.script_of(scenario) is not None
        if not (scripted or goes_live):
            path, line = self.suite.places[scenario.id]
            remedy = "Name one in `controls.script`, or pass --live for the app's real model."
            raise ScenarioLoadError(f"{path}:{line}: scenario `{scenario.id}` has no script. {remedy}")
        if scripted:
            yield from (Job(scenario.id, "A", number) for number in ([0] if live else numbers))
        if scenario.expectations.expects_effect:  # no other scenario can be vacuous
            yield Job(scenario.id, "A", 0, doing_nothing=True)
        if goes_live:
            yield from (Job(scenario.id, "B", number) for number in numbers)


def run_suite(suite: Suite, plan: Plan | None = None, live: Agent | None = None) -> SuiteRun:
    runner = Runner(suite, plan or Plan(), live=live is not None)
    return runner.conclude(list(runner.run(live)))


def _profile(suite: Suite, path: Path | None, live: bool) -> Profile | None:
    """Live trials that no gate looks at could all fail under a PASS, so they get the default gate."""
    profile = profile_of(suite, path)
    if live and profile and not any(gate.mode == "B" for gate in profile.gates):
        return profile.model_copy(update={"gates": (*profile.gates, *default_profile({"B"}).gates)})
    return profile


def _short_of_passing(card: Scorecard, reason: str) -> Scorecard:
    decision: Decision = "fail" if card.decision == "fail" else "inconclusive"
    return replace(card, decision=decision, passed=False, reasons=(*card.reasons, reason))


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Nearly all that a trial makes lives until it is judged, so searching it for garbage earlier finds none."""
    before = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        if before[0] != _YOUNG_OBJECTS:  # else another thread's trial has raised it, and restores it
            gc.set_threshold(*before)


def _mapped(
    pool: futures.Executor, do: Callable[[list[Job]], list[Trial]], batches: list[list[Job]]
) -> Iterator[Trial]:
    try:
        yield from chain.from_iterable(pool.map(do, batches))
    finally:
        pool.shutdown(cancel_futures=True)


_WORKERS_RUNNER: dict[Path, Runner] = {}


def _in_worker(path: Path, plan: Plan, jobs: list[Job]) -> list[Trial]:
    if path not in _WORKERS_RUNNER:
        _WORKERS_RUNNER[path] = Runner(load_suite(path), plan)
    return _WORKERS_RUNNER[path].do(jobs)
