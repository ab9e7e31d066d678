"""The tests that `pytest_plugin` collects."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from surerun.printable import safe
from surerun_harness.loading import load_suite
from surerun_harness.report.terminal import decision_lines, failure_lines, first_failures, plain
from surerun_harness.runner import Plan, Runner, Trial
from surerun_harness.scorecard import profile_of
from surerun_kernel.errors import Invalid


class SuiteFile(pytest.File):
    runner: Runner

    def collect(self) -> Iterator[pytest.Item]:
        try:
            self.runner = Runner(load_suite(os.path.relpath(self.path, self.config.invocation_params.dir)), Plan())
            profile = profile_of(self.runner.suite)
        except Invalid as error:
            raise self.CollectError(safe(str(error))) from None
        self._trials: dict[str, list[Trial]] = {}
        quarantine = {each.scenario: each for each in (profile.quarantine if profile else ())}
        for id, scenario in self.runner.scenarios.items():
            item = ScenarioItem.from_parent(self, name=id, suite=self)
            item.extra_keyword_matches.update([scenario.category, *scenario.tags, *filter(None, [scenario.split])])
            if entry := quarantine.get(id):  # the gate fails if the quarantine has run out
                item.add_marker(pytest.mark.xfail(reason=f"quarantined until {entry.deadline}", strict=False))
            yield item
        yield GateItem.from_parent(self, name="(gate)", suite=self)

    def trials(self, id: str) -> list[Trial]:
        """They run once, for the scenario's test or for the gate's, whichever asks first."""
        if id not in self._trials:
            self._trials[id] = self.runner.do(self.runner.jobs[id])
        return self._trials[id]


class _Item(pytest.Item):
    def __init__(self, *, suite: SuiteFile, **more: Any) -> None:
        super().__init__(**more)
        self.suite = suite

    def reportinfo(self) -> tuple[Path, int, str]:
        path, line = self.suite.runner.suite.places.get(self.name, (self.path, 1))
        return self.config.invocation_params.dir / path, line - 1, self.name


class ScenarioItem(_Item):
    def runtest(self) -> None:
        if failures := first_failures(trial.failure for trial in self.suite.trials(self.name) if trial.failure):
            pytest.fail(plain(failure_lines(failures[0])), pytrace=False)


class GateItem(_Item):
    """It judges the whole suite, whichever of the scenarios' tests were selected."""

    def runtest(self) -> None:
        runner = self.suite.runner
        run = runner.conclude([trial for id in runner.scenarios for trial in self.suite.trials(id)])
        if not run.card.passed:
            pytest.fail(plain(decision_lines(run)), pytrace=False)
