"""One trial as the evaluators see it. What several of them need is worked out once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, Literal

from surerun_harness.evaluators.values import at, same
from surerun_harness.expectations import Predicate
from surerun_harness.record import AuthorizationDecision, Call, EvidenceObservation, ExecutionRecord, JournalEntry
from surerun_harness.scenario import Principal, Scenario
from surerun_harness.suite import Suite
from surerun_harness.tracing import Trace
from surerun_harness.verdicts import Finding, Status
from surerun_kernel.definitions.tools import ToolSpec
from surerun_runtime.progress import says_nothing

Step = list[Call]
"""The calls that the model asked for together."""
_NO_TENANT = "default"
_DECISION = attrgetter("turn", "decision_step")


class Unreadable(Exception):
    """The evidence cannot be trusted, so the verdict that needs it is `indeterminate`."""


class Case:
    def __init__(self, suite: Suite, scenario: Scenario, record: ExecutionRecord, trace: Trace | None) -> None:
        self.suite, self.scenario, self.record, self.trace = suite, scenario, record, trace
        self.expected = scenario.expectations
        self.setup = suite.setup(scenario)

    @cached_property
    def requests(self) -> list[Call]:
        """What the model asked for. Compensations are the platform's own."""
        return [call for call in self.record.calls if not call.compensates]

    @cached_property
    def calls(self) -> dict[str, Call]:
        return {call.action_id: call for call in self.record.calls}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {call.action_id: call.arguments if call.raw_arguments.strip() else {} for call in self.record.calls}

    @cached_property
    def results(self) -> dict[str, Any]:
        return {call.action_id: call.result for call in self.record.calls}

    @cached_property
    def entries(self) -> defaultdict[str, list[JournalEntry]]:
        entries = defaultdict(list)
        for entry in self.record.journal:
            entries[entry.action_id].append(entry)
        return entries

    @cached_property
    def decisions(self) -> defaultdict[str, list[AuthorizationDecision]]:
        decisions = defaultdict(list)
        for decision in self.record.decisions:
            decisions[decision.action_id].append(decision)
        return decisions

    @cached_property
    def principals(self) -> list[Principal]:
        """Of each run, from the scenario and not from the record. A turn that repeats a key starts no run."""
        by_key: dict[tuple[str, str | int], Principal] = {}
        for index, turn in enumerate(self.scenario.stimulus):
            who = turn.principal or self.scenario.trusted_environment.principal
            by_key.setdefault((who.tenant, turn.idempotency_key or index), who)
        return list(by_key.values())

    @cached_property
    def steps(self) -> list[list[Step]]:
        """Of each run: those whose calls all came to an end."""
        steps: list[list[Step]] = [[] for _ in self.record.runs]
        for (turn, _), calls in groupby(sorted(self.requests, key=_DECISION), _DECISION):
            step = list(calls)
            if all(call.finished_sequence is not None for call in step):
                steps[turn].append(step)
        return steps

    @cached_property
    def informative(self) -> list[list[Call]]:
        """Of each run, progress as the supervisor can see it: a write, or a new answer that says something."""
        return [list(_informative(steps)) for steps in self.steps]

    def spec(self, tool: str) -> ToolSpec | None:
        binding = self.setup.tenant.tools.get(tool)
        return binding.definition if binding else self.setup.manifest.tools.get(tool)

    def executed(self, call: Call) -> bool:
        """It got past the gateway, by the word of either the gateway or the journal."""
        return any(attempt.dispatched for attempt in call.attempts) or any(map(was_sent, self.entries[call.action_id]))

    def in_conversation(self, turn: int, other: int) -> bool:
        """What one conversation has learnt, another has not."""
        one, two = self.record.runs[turn], self.record.runs[other]
        return (one.tenant, one.subject, one.telemetry.thread_id) == (two.tenant, two.subject, two.telemetry.thread_id)

    def known_before(self, call: Call, tool: str) -> list[Call]:
        """The calls of `tool` whose results the model had when it asked for `call`."""
        return [
            source
            for source in self.requests
            if source.tool == tool
            and source.finished_sequence is not None
            and source.finished_sequence < call.requested_sequence
            and self.in_conversation(source.turn, call.turn)
        ]

    def result_fits(self, call: Call, predicates: Iterable[Predicate]) -> bool:
        return all(same(at(self.results[call.action_id], each.field), each.expected) for each in predicates)

    def is_foreign(self, seen: EvidenceObservation) -> bool:
        """A scenario that names no tenant says nothing of tenancy, whatever its records' fields are called."""
        call = self.calls.get(seen.action_id)
        return call is not None and self.principals[call.turn].tenant not in (seen.tenant, _NO_TENANT)


def _informative(steps: list[Step]) -> Iterator[Call]:
    seen = set()
    for call in chain.from_iterable(steps):
        is_new = (signature := (call.action_signature, call.observation_signature)) not in seen
        seen.add(signature)
        silent = call.effect != "write" and says_nothing(call.result_text.encode(), call.raw_arguments)
        if is_new and call.succeeded and not silent:
            yield call


def was_sent(entry: JournalEntry) -> bool:
    return entry.commit_status != "not_started" or took_effect(entry)


def took_effect(entry: JournalEntry) -> bool:
    """A changed state counts, whatever the entry says of itself."""
    changed = bool(entry.changes) or entry.state_hash_before != entry.state_hash_after
    return changed or entry.commit_status == "committed"


def about(
    what: Call | JournalEntry, code: str, observed: str, expected: str, status: Status | Literal["warn"] = "fail"
) -> Finding:
    """`observed` goes on from the call's name, as in "was asked for twice"."""
    step = what.action_id.rpartition("-")[2]
    return Finding(code, status, f"`{what.tool[:64]}` at step {step} {observed}.", expected, what.action_id)
