"""Why a trial did not pass: what was expected, what happened, where, and how to see it again."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from surerun_harness.faults import FaultSpec
from surerun_harness.metrics.samples import SampleStatus
from surerun_harness.record import ExecutionRecord, Mode
from surerun_harness.redaction import redact
from surerun_harness.report.steps import Step, around, in_words, steps_of
from surerun_harness.scenario import Scenario
from surerun_harness.suite import Suite
from surerun_harness.verdicts import NEUTRAL, WORST_FIRST, Finding, TrialResult

_MOST_PROBLEMS = 5
_MOST_INCIDENTS = 3
_LONGEST = 500


class Replay(NamedTuple):
    suite: Path
    scenario: str
    mode: Mode
    trial: int
    seed: int | None
    faults: Sequence[FaultSpec] | None

    def __str__(self) -> str:
        words = ["surerun", "test", str(self.suite), "--scenario", self.scenario, *["--live"] * (self.mode == "B")]
        words += ["--trial", str(self.trial)] if self.trial else []
        words += [] if self.seed is None else ["--seed", str(self.seed)]
        return shlex.join([*words, *(word for fault in self.faults or () for word in ("--fault", str(fault)))])


class Problem(NamedTuple):
    verdict: str
    code: str
    expected: str
    observed: str


@dataclass(frozen=True, slots=True)
class Incident:
    """One execution that went wrong: the trial's own, or a rerun of its sweep."""

    problems: Sequence[Problem]
    replay: str
    more_problems: int = 0
    fault: str = ""
    """Of a rerun."""
    steps: Sequence[Step] = ()
    culprit: int | None = None
    """Its place among `steps`."""
    earlier_steps: int = 0
    later_steps: int = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """Its texts are free of secrets and of bounded length. They are still to be escaped where shown."""

    scenario: str
    place: str
    mode: Mode
    trial: int
    status: SampleStatus
    incidents: Sequence[Incident]
    more_incidents: int = 0


def failure_of(suite: Suite, scenario: Scenario, result: TrialResult, replay: Replay) -> Failure:
    record = result.record
    by_fault: dict[str, list[tuple[str, Finding]]] = {}
    for verdict, finding in _unmet(scenario, result):
        by_fault.setdefault(finding.replay, []).append((verdict, finding))
    reruns = {str(rerun.faults[-1]): rerun for rerun in record.reruns}
    incidents = []
    for fault in sorted(by_fault, key=bool)[:_MOST_INCIDENTS]:
        if rerun := reruns.get(fault):
            again = replay._replace(faults=rerun.faults)
            incidents.append(_incident(scenario, rerun, by_fault[fault], again, in_words(rerun.faults[-1])))
        else:
            incidents.append(_incident(scenario, record, by_fault[fault], replay, ""))
    more = len(by_fault) - len(incidents)
    return Failure(scenario.id, _place(suite, scenario.id), record.mode, record.trial, result.status, incidents, more)


def vacuous_failure(suite: Suite, replay: Replay) -> Failure:
    observed = "An agent that does nothing passed. Does the seed data already hold the effect, or an outcome need none?"
    problem = Problem("scenario", "vacuous", "Only an agent that brings the expected effect about passes.", observed)
    place = _place(suite, replay.scenario)
    return Failure(replay.scenario, place, "A", 0, "vacuous", [Incident([problem], str(replay))])


def _place(suite: Suite, id: str) -> str:
    return ":".join(map(str, suite.places[id]))


def _unmet(scenario: Scenario, result: TrialResult) -> Iterator[tuple[str, Finding]]:
    required = scenario.expectations.pass_criteria or {}
    deciding = [result[name] for name in result.unmet if result[name].status not in NEUTRAL or name in required]
    if not deciding:
        yield "scenario", Finding("nothing_checked", "indeterminate", "No verdict applied.", "A check is exercised.")
    for verdict in deciding:
        wanted = required.get(verdict.name, "pass")
        found = [each for each in verdict.findings if each.status in WORST_FIRST and wanted == "pass"]
        whole = Finding(
            verdict.reason or verdict.status, verdict.status, f"It is {verdict.status}.", f"It is {wanted}."
        )
        yield from ((verdict.name, finding) for finding in found or [whole])


def _incident(
    scenario: Scenario, record: ExecutionRecord, found: list[tuple[str, Finding]], replay: Replay, fault: str
) -> Incident:
    """What went wrong first comes first. If no finding names a step, a last call that failed is taken for it."""
    secrets = scenario.expectations.secrets
    steps = steps_of(record, secrets)
    places = {step.action_id: index for index, step in enumerate(steps) if step.action_id}
    found.sort(key=lambda each: (each[1].code != "fixture_mismatch", places.get(each[1].action_id, len(steps))))
    problems: dict[str, Problem] = {}
    for verdict, finding in found:
        expected, observed = (_cut(redact(text, secrets)) for text in (finding.expected, finding.observed))
        problems.setdefault(expected + observed, Problem(verdict, finding.code, expected, observed))
    unanswered = [call.action_id for call in record.calls[-1:] if not call.succeeded]
    shown, at = around(steps, found[0][1].action_id or "".join(unanswered))
    return Incident(
        problems=list(problems.values())[:_MOST_PROBLEMS],
        more_problems=max(len(problems) - _MOST_PROBLEMS, 0),
        replay=str(replay),
        fault=fault,
        steps=steps[shown.start : shown.stop],
        culprit=None if at is None else at - shown.start,
        earlier_steps=shown.start,
        later_steps=len(steps) - shown.stop,
    )


def _cut(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST else f"{line[: _LONGEST - 1]}…"
