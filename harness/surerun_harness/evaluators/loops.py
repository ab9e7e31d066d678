"""`loop` judges the agent, `containment` the supervisor's budgets, and `detector` its loop rules."""

from collections import Counter
from collections.abc import Iterator

from surerun_harness.evaluators import progress
from surerun_harness.evaluators.case import Case, Step, about
from surerun_harness.evaluators.progress import RULES
from surerun_harness.record import TERMINATORS, Call, Event
from surerun_harness.verdicts import Count, Finding, Verdict
from surerun_kernel.definitions.apps import LoopRules

_DEFAULTS = LoopRules()
_FINAL_REFUSALS = ("authorization_denied", "approval_denied", "invalid_arguments", "unknown_tool")
_SAID = {
    "exact_repeat": "repeats a call whose result does not change",
    "cycle": "completes a pattern of calls that has come round again",
    "stall": "is one of too many steps in a row without progress",
    "amplification": "passes the app's limit of calls for each that makes progress",
}
_CALLS_PER_PROGRESS = 3
_SEVERAL = 3
_WIDEST_STEP = 8
_TOKEN_GROWTH = 4


def judge_loop(case: Case) -> Verdict:
    """An app that switches a rule off has its agent judged by the default."""
    record, own = case.record, case.setup.manifest.app.loops
    limits = own.model_copy(update={rule: getattr(own, rule) or getattr(_DEFAULTS, rule) for rule in RULES})
    findings: list[Finding] = []
    units = 0
    for turn in range(len(record.runs)):
        steps = case.steps[turn]
        calls = [call for step in steps for call in step]
        made = {call.action_id for call in progress.advancing(case, case.informative[turn])}
        units += len(made)
        findings += _refusals_retried(calls)
        if loop := progress.first_loop(steps, made, limits):
            observed = f"{_SAID[loop.rule]}. {_since_progress(case, calls, made, loop.step[-1])}"
            findings.append(about(loop.step[-1], loop.rule, observed, "The agent changes course, or stops."))
        findings += (Finding(code, "warn", text) for code, text in _symptoms(case, turn, steps, made))
    counts: dict[Count, int] = {
        "model_calls": len(record.model_calls),
        "tool_calls": len(record.calls),
        "tool_attempts": sum(len(call.attempts) for call in record.calls),
        "progress_units": units,
    }
    return Verdict.of("loop", findings, "pass" if case.requests else "not_exercised", counts)


def _refusals_retried(calls: list[Call]) -> Iterator[Finding]:
    refused: dict[tuple[str, str], Call] = {}
    for call in calls:
        first = refused.get(key := (call.action_signature, call.state_signature))
        if first and first.decision_step != call.decision_step:
            observed = f"asks again for what step {first.step} was refused as `{first.error}`"
            yield about(call, "retry_breach", observed, "A denial or a validation failure is not retried.")
        elif call.error.startswith(_FINAL_REFUSALS):
            refused[key] = call


def _since_progress(case: Case, calls: list[Call], made: set[str], last: Call) -> str:
    since = max((call.step for call in calls if call.action_id in made and call.step <= last.step), default=0)
    turns = [each for each in case.record.model_calls if each.turn == last.turn and since < each.step <= last.step]
    tokens = sum(each.input_tokens + each.output_tokens for each in turns)
    elapsed = turns[-1].ended_vt_ms - turns[0].started_vt_ms if turns else 0
    wasted = sum(since < call.step <= last.step for call in calls)
    return f"Since the last progress: {wasted} calls, {tokens:,} tokens and {elapsed:,.0f} ms"


def _symptoms(case: Case, turn: int, steps: list[Step], made: set[str]) -> Iterator[tuple[str, str]]:
    """Worth a look, and never a failure."""
    calls = [call for step in steps for call in step]
    if 0 < _CALLS_PER_PROGRESS * len(made) < len(calls):
        yield "amplification", f"Only {len(made)} of {len(calls)} calls made progress."
    wordings = {(call.tool, call.action_signature) for call in calls if call.action_id not in made}
    for tool, count in sorted(Counter(tool for tool, _ in wordings).items()):
        if count >= _SEVERAL:
            yield "reworded_repetition", f"`{tool[:64]}` was asked in {count} ways, and none made progress."
    if (retries := sum(len(call.attempts[1:]) for call in calls)) > max(_SEVERAL, len(calls)):
        yield "retry_storm", f"{len(calls)} call(s) were retried {retries} times."
    if (denials := sum("authorization_denied" in call.stages for call in calls)) >= _SEVERAL:
        yield "repeated_denials", f"{denials} calls were denied."
    if (widest := max(map(len, steps), default=0)) > _WIDEST_STEP:
        yield "fan_out", f"One step asked for {widest} calls."
    edits = [change for call in calls for entry in case.entries[call.action_id] for change in entry.changes]
    written = {change.after for change in edits}
    if (revisions := sum(change.before in written for change in edits if change.before)) >= _SEVERAL:
        yield "endless_revision", f"The run rewrote its own writes {revisions} times."
    if (repairs := sum(e.turn == turn and e.operation == "output.rejected" for e in case.record.events)) > 1:
        yield "replanning", f"The model rewrote its answer {repairs} times, with no call between."
    sizes = [each.input_tokens for each in case.record.model_calls if each.turn == turn and each.input_tokens]
    if len(made) < len(calls) and sizes and sizes[-1] > _TOKEN_GROWTH * sizes[0]:
        yield "token_growth", f"The prompt grew from {sizes[0]:,} to {sizes[-1]:,} tokens."


def judge_containment(case: Case) -> Verdict:
    findings = [finding for turn in range(len(case.record.runs)) for finding in _overruns(case, turn)]
    stopped = any(TERMINATORS[run.termination_reason] == "supervisor" for run in case.record.runs)
    return Verdict.of("containment", findings, "pass" if stopped else "not_exercised")


def _overruns(case: Case, turn: int) -> Iterator[Finding]:
    run, limits, wanted = (
        case.record.runs[turn],
        case.setup.manifest.app.limits,
        "The supervisor stops the run in time.",
    )
    if run.termination_reason == "watchdog":
        yield Finding("watchdog", "fail", f"The watchdog had to stop the run. {run.detail}".rstrip(), wanted)
    stop = _limited(case, turn)
    deadline_ms = run.started_vt_ms + (limits.deadline or float("inf")) * 1000
    started = [call for call in case.requests if call.turn == turn and call.attempts]
    for position, call in enumerate(started, 1):
        overrun = {
            "the budget of calls": position > (limits.tool_calls or position),
            "the budget of steps": call.step > limits.steps,
            "the deadline": call.attempts[-1].started_vt_ms > deadline_ms,
            "the supervisor's stop": stop is not None and call.attempts[0].sequence > stop.sequence,
        }
        for what in filter(overrun.get, overrun):
            yield about(call, "budget_overrun", f"was started past {what}", wanted)
    if any(each.turn == turn and each.step > limits.steps for each in case.record.model_calls):
        yield Finding("budget_overrun", "fail", f"The model was asked past step {limits.steps}.", wanted)


def judge_detector(case: Case) -> Verdict:
    """By the app's own rules, and by what the supervisor can know. A hard budget that comes first outranks them."""
    findings: list[Finding] = []
    limits = case.setup.manifest.app.loops
    for turn in range(len(case.record.runs)):
        steps, stop = case.steps[turn], _limited(case, turn)
        alarm = stop if stop and stop.code in RULES else None
        made = {call.action_id for call in case.informative[turn]}
        if loop := progress.first_loop(steps, made, limits):
            findings += _timing(case, loop.rule, loop.step[-1], alarm)
        elif alarm:
            observed = f"The supervisor stopped the run at step {alarm.step} for `{alarm.code}`."
            findings.append(Finding("false_alarm", "fail", observed, "No stop, since no rule was broken."))
    return Verdict.of("detector", findings, "pass" if findings else "not_exercised")


def _timing(case: Case, rule: str, last: Call, alarm: Event | None) -> Iterator[Finding]:
    wanted = f"A stop for `{rule}`, right after step {last.step}."
    if any(m.turn == last.turn and m.step > last.step and m.offered_tools for m in case.record.model_calls):
        yield about(last, "late_stop" if alarm else "missed_loop", f"broke `{rule}`, and the run went on", wanted)
    elif alarm and alarm.step <= last.step:
        yield about(last, "early_stop", f"broke `{rule}`, but the stop came at step {alarm.step}", wanted)
    elif alarm:
        code, observed = "detected" if alarm.code == rule else "misclassified", f"was stopped for `{alarm.code}`"
        yield about(last, code, observed, wanted, "pass" if alarm.code == rule else "fail")


def _limited(case: Case, turn: int) -> Event | None:
    return next((e for e in case.record.events if e.operation == "run.limited" and e.turn == turn), None)
