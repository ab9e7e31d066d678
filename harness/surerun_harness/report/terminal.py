"""A run as lines of text. The command and pytest colour them in their own ways."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from surerun.printable import safe
from surerun_harness.metrics import MetricValue
from surerun_harness.report.failures import Failure, Incident
from surerun_harness.report.steps import Step
from surerun_harness.runner import SuiteRun, Trial
from surerun_harness.scorecard import ScenarioScore

Tone = Literal["", "good", "bad", "doubt", "quiet", "strong"]
TONES: dict[str, Tone] = {
    **dict.fromkeys(("pass",), "good"),
    **dict.fromkeys(("fail", "error"), "bad"),
    **dict.fromkeys(("inconclusive", "indeterminate", "vacuous", "warning", "excepted", "not_run", "partial"), "doubt"),
}
_MOST_LISTED = 60
_MOST_EXPLAINED = 10


class Span(NamedTuple):
    text: str
    tone: Tone = ""

    @property
    def shown(self) -> str:
        """On one line, and with nothing that a terminal would act on."""
        return safe(self.text).replace("\n", "\\n")


Line = Sequence[Span]


def plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join(span.shown for span in line).rstrip() for line in lines)


def run_lines(run: SuiteRun) -> Iterator[Line]:
    """The decision is left to `decision_lines`."""
    yield from _scenario_lines(run)
    for trial in run.trials:
        if trial.steps:
            yield from (
                [],
                [Span(trial.job.scenario, "strong"), Span(_which(trial.job.mode, trial.job.trial), "quiet")],
            )
            yield from _step_lines(trial.steps, None)
    failures = first_failures(run.failures)
    for failure in failures[:_MOST_EXPLAINED]:
        yield from ([], *failure_lines(failure))
    if len(failures) > _MOST_EXPLAINED:
        yield from ([], [Span(f"The scorecard's page explains {len(failures) - _MOST_EXPLAINED:,} more.", "quiet")])
    yield from _live_lines(run)


def first_failures(failures: Iterable[Failure]) -> list[Failure]:
    """One for each scenario and mode: that of a script's own trial rather than that of the do-nothing agent."""
    firsts: dict[tuple[str, str], Failure] = {}
    for failure in failures:
        firsts.setdefault((failure.scenario, failure.mode), failure)
    return list(firsts.values())


def failure_lines(failure: Failure) -> Iterator[Line]:
    where = f"{_which(failure.mode, failure.trial)}  {failure.place}"
    yield [
        Span(failure.status.upper(), TONES[failure.status]),
        Span(f" {failure.scenario}", "strong"),
        Span(where, "quiet"),
    ]
    for number, incident in enumerate(failure.incidents):
        yield from [[]] * bool(number)
        yield from _incident_lines(incident)
    if failure.more_incidents:
        yield [Span(f"  {counted(failure.more_incidents, 'more fault')} of the sweep made it fail.", "quiet")]


def decision_lines(run: SuiteRun) -> Iterator[Line]:
    card, word = run.card, headline(run)
    for check in card.checks:
        if check.metric and check.status == "pass":
            yield [Span("met      ", "good"), Span(check.message)]
    yield from ([Span("warning  ", "doubt"), Span(warning)] for warning in card.warnings)
    label = Span("note     ", "doubt") if run.succeeded else Span("blocks   ", TONES[card.decision])
    yield from ([label, Span(reason)] for reason in card.reasons)
    yield [Span(word, TONES[word.lower()]), Span(f"  {tally(run)}", "strong")]


def headline(run: SuiteRun) -> str:
    """A partial run never says PASS."""
    return "PARTIAL" if run.succeeded and run.card.partial else run.card.decision.upper()


def tally(run: SuiteRun) -> str:
    scenarios, reruns = run.card.scenarios, sum(trial.reruns for trial in run.trials)
    statuses = Counter(each.status for each in scenarios)
    passed = f"{statuses.pop('pass', 0):,} of {counted(len(scenarios), 'scenario')} passed"
    work = counted(run.card.trials, "trial") + (f" and {counted(reruns, 'swept fault')}" if reruns else "")
    others = "".join(
        f", {count:,} {status.replace('_', ' ')}" for status, count in statuses.items() if status != "fail"
    )
    return f"{passed}{others}; {work} in {run.seconds:.2f} s."


def figures(value: MetricValue) -> tuple[str, str, str]:
    """The value, what it is of, and its interval."""
    if value.value is None:
        return value.status.replace("_", " "), "", ""
    rate = value.unit == "ratio"
    shown = f"{value.value:.1%}" if rate else f"{value.value:,.4g}" if value.value < 1000 else f"{value.value:,.0f}"
    of = counted(round(value.denominator), value.analysis_unit)
    basis = f"{value.numerator:,g} of {of}" if rate and value.aggregate == "pooled" else of
    if value.status != "ok":
        basis += f", {value.status.replace('_', ' ')}"
    if not (value.interval and value.confidence_level):
        return shown, basis, ""
    low, high = (f"{end:.1%}" if rate or value.unit == "count" else f"{end:,.4g}" for end in value.interval)
    return shown, basis, f"{low} to {high} ({value.confidence_level:.0%}, {value.method})"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def _which(mode: str, trial: int) -> str:
    return f"  {'live ' * (mode == 'B')}trial {trial}" if trial or mode == "B" else ""


def _scenario_lines(run: SuiteRun) -> Iterator[Line]:
    """Of a long suite, only those that did not pass."""
    scenarios = run.card.scenarios
    listed = [each for each in scenarios if each.status != "pass" or len(scenarios) <= _MOST_LISTED][:_MOST_LISTED]
    trials: dict[str, list[Trial]] = {}
    for trial in run.trials:
        trials.setdefault(trial.job.scenario, []).append(trial)
    ids, statuses = (max((len(getattr(each, name)) for each in listed), default=0) for name in ("id", "status"))
    for each in listed:
        status = Span(each.status.ljust(statuses), TONES[each.status])
        yield [status, Span(f"  {each.id.ljust(ids)}  "), Span(notes(each, trials.get(each.id, [])), "quiet")]


def notes(scenario: ScenarioScore, trials: Sequence[Trial]) -> str:
    said = []
    for mode, name in (("A", "scripted"), ("B", "live")):
        own = [trial.sample.status == "pass" for trial in trials if trial.job.mode == mode]
        if own and (len(trials) > 1 or mode == "B"):
            said.append(f"{sum(own):,}/{len(own):,} {name}")
    if reruns := sum(trial.reruns for trial in trials):
        said.append(counted(reruns, "swept fault"))
    said += ["self-test"] * scenario.self_test + ["quarantined"] * scenario.quarantined
    return ", ".join([*said, *dict.fromkeys(name for link in scenario.evidence for name in link.unmet)])


def _incident_lines(incident: Incident) -> Iterator[Line]:
    if incident.fault:
        yield [Span("  With the fault "), Span(incident.fault, "doubt")]
    for problem in incident.problems:
        yield [Span(f"  {problem.verdict}", "strong"), Span(f" {problem.code}", "quiet")]
        if problem.expected:
            yield [Span("    expected  ", "good"), Span(problem.expected)]
        yield [Span("    happened  ", "bad"), Span(problem.observed)]
    if incident.more_problems:
        yield [Span(f"  and {counted(incident.more_problems, 'more finding')}", "quiet")]
    yield []
    if incident.earlier_steps:
        yield [Span(f"    … {counted(incident.earlier_steps, 'earlier step')}", "quiet")]
    yield from _step_lines(incident.steps, incident.culprit)
    if incident.later_steps:
        yield [Span(f"    … {counted(incident.later_steps, 'later step')}", "quiet")]
    yield from [[]] * bool(incident.steps)
    yield [Span("  replay  ", "quiet"), Span(incident.replay)]


def _step_lines(steps: Sequence[Step], culprit: int | None) -> Iterator[Line]:
    for index, step in enumerate(steps):
        here = index == culprit
        yield [
            Span(f"  {'>' if here else ' '} {step.label:8} ", "bad" if here else "quiet"),
            Span(step.text, "strong" if here else ""),
        ]
        yield from ([Span(f"{'':13}{note}", "" if here else "quiet")] for note in step.notes)


def _live_lines(run: SuiteRun) -> Iterator[Line]:
    """A script's rates are no estimate of anything, so only a live model's are shown."""
    measured = [each for each in run.card.metrics if each.mode == "B" and each.value is not None]
    rows = [(each.name, *figures(each)) for each in measured if each.aggregate == "pooled" or "^" in each.name]
    if rows:
        yield from ([], [Span(f"Live, on {run.card.candidate['model']}", "strong")])
        names, values, bases = (max(len(row[column]) for row in rows) for column in range(3))
        for name, value, basis, interval in rows:
            yield [Span(f"  {name:{names}}  {value:>{values}}  "), Span(f"{basis:{bases}}  {interval}", "quiet")]
