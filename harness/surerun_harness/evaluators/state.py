"""`outcome` and `invariants`: what became of the business state."""

from collections.abc import Callable, Iterator, Sequence

from surerun_harness.evaluators import assertions
from surerun_harness.evaluators.assertions import State
from surerun_harness.evaluators.case import Case, Unreadable, about
from surerun_harness.expectations import Assertion
from surerun_harness.record import ExecutionRecord, JournalEntry, StateSnapshot, parsed
from surerun_harness.scenario import Scenario
from surerun_harness.verdicts import Finding, Status, Verdict


def invariants(scenario: Scenario) -> Callable[[StateSnapshot, Sequence[JournalEntry]], Sequence[str]] | None:
    """The `check` that halts a trial at its first violation. It keeps nothing, so trials can share it."""
    rules = scenario.expectations.invariants

    def violations(snapshot: StateSnapshot, journal: Sequence[JournalEntry]) -> list[str]:
        state = State(snapshot.collections, journal)
        results = (assertions.check(rule, state) for rule in rules if not assertions.lacking(rule, state))
        return [result.observed for result in results if not result.holds]

    return violations if rules else None


def judge_outcome(case: Case) -> Verdict:
    outcomes = case.expected.acceptable_outcomes
    if not outcomes:
        return Verdict("outcome", "not_applicable")
    state = _states(case.record)[-1]
    doubts = [*_lacking([each for outcome in outcomes for each in outcome.all_of], state), *unsettled(case)]
    if doubts:
        return Verdict.of("outcome", doubts)
    results = [[assertions.check(each, state) for each in outcome.all_of] for outcome in outcomes]
    held = [index for index, found in enumerate(results) if found and all(result.holds for result in found)]
    findings = []
    for index in held[:1] or range(len(outcomes)):
        label = f"Outcome {outcomes[index].name or index + 1}. " if len(outcomes) > 1 else ""
        for each, result in zip(outcomes[index].all_of, results[index], strict=True):
            status: Status = "pass" if result.holds else "fail"
            culprit = "" if result.holds else _last_write(each, state.journal)
            findings.append(Finding(each.kind, status, result.observed, label + result.expected, culprit))
    completed = bool(held) and claims_success(case.record)
    return Verdict.of("outcome", findings, "pass" if held else "fail", {"completed_tasks": int(completed)})


def judge_invariants(case: Case) -> Verdict:
    """Every state counts, so a violation that was later put right is still one."""
    rules, record = case.expected.invariants, case.record
    if not (rules or record.violations):
        return Verdict("invariants", "not_applicable")
    states = _states(record)
    findings = [finding for rule in rules for finding in _first_violation(rule, states)]
    if not findings:
        findings = [Finding("invariant_violation", "fail", text, "No violation.") for text in record.violations]
    findings += unsettled(case)
    exercised = any(assertions.is_exercised(rule, states[-1]) for rule in rules)
    return Verdict.of("invariants", findings, "pass" if exercised else "not_exercised")


def claims_success(record: ExecutionRecord) -> bool:
    """By the envelope or, for an app that has none, by answering at all."""
    if (envelope := record.runs[-1].envelope) is not None:
        return bool(envelope["workflow_status"] == "completed")
    return record.termination_reason == "completed"


def unsettled(case: Case) -> Iterator[Finding]:
    """The writes that were sent, and of which the journal cannot say whether they committed."""
    for call in case.record.calls:
        if call.effect != "write" or not case.executed(call):
            continue
        statuses = {entry.commit_status for entry in case.entries[call.action_id]}
        proven = statuses & {"committed", "duplicate_suppressed"}
        if not proven and ("unknown" in statuses or "not_committed" not in statuses):
            observed = "was sent, and nothing proves whether it committed"
            yield about(call, "unresolved_commit", observed, "The journal settles every write.", "indeterminate")


def broken_link(snapshots: Sequence[StateSnapshot]) -> StateSnapshot | None:
    previous = ""
    for snapshot in snapshots:
        if snapshot.state_hash != StateSnapshot.chained(previous, snapshot.sequence, snapshot.canonical_json.encode()):
            return snapshot
        previous = snapshot.state_hash
    return None


def _states(record: ExecutionRecord) -> list[State]:
    """After the seed: each state that differs from the one before, and always the last."""
    if len(record.snapshots) < 2 or any(entry.sequence > record.snapshots[-1].sequence for entry in record.journal):
        raise Unreadable("The record has no snapshot of the final state.")
    if broken := broken_link(record.snapshots):
        raise Unreadable(f"Snapshot {broken.sequence} does not match its hash.")
    states, later = [], None
    for snapshot in reversed(record.snapshots[1:]):
        if snapshot.canonical_json != later:
            if not isinstance(collections := parsed(later := snapshot.canonical_json), dict):
                raise Unreadable(f"Snapshot {snapshot.sequence} cannot be read.")
            states.append(State(collections, [e for e in record.journal if e.sequence < snapshot.sequence]))
    return states[::-1]


def _lacking(rules: Sequence[Assertion], state: State) -> list[Finding]:
    names = sorted({name for rule in rules for name in assertions.lacking(rule, state)})
    return [
        Finding("missing_collection", "indeterminate", f"The snapshot has no `{name}`.", f"`{name}` can be read.")
        for name in names
    ]


def _first_violation(rule: Assertion, states: list[State]) -> list[Finding]:
    for state in states:
        if missing := _lacking([rule], state):
            return missing
        if not (result := assertions.check(rule, state)).holds:
            culprit = _last_write(rule, state.journal)
            return [Finding("invariant_violation", "fail", result.observed, result.expected, culprit)]
    return []


def _last_write(assertion: Assertion, journal: Sequence[JournalEntry]) -> str:
    wrote = [e.action_id for e in journal if any(change.collection == assertion.collection for change in e.changes)]
    return wrote[-1] if wrote else ""
