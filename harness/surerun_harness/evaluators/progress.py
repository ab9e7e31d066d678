"""Replays the loop rules on the record's signatures. It does not ask the supervisor, whose work it is to check."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from surerun_harness.evaluators import rules
from surerun_harness.evaluators.case import Case, Step, took_effect
from surerun_harness.evaluators.trajectory import satisfies
from surerun_harness.record import Call
from surerun_kernel.definitions.apps import LoopRules

RULES = ("exact_repeat", "cycle", "stall", "amplification")
"""In their order of precedence."""


class Loop(NamedTuple):
    rule: str
    step: Step
    """The first that breaks the rule."""


def advancing(case: Case, candidates: Iterable[Call]) -> list[Call]:
    """Of the informative calls, those that also advance this scenario."""
    expected, found = case.expected, []
    writes: set[str] = set()
    for call in candidates:
        if call.effect == "write":
            repeats = call.action_signature in writes or not any(map(took_effect, case.entries[call.action_id]))
            writes.add(call.action_signature)
            if repeats:
                continue
        if rules.is_unlisted(case, call) or rules.stray_argument(case, call) or rules.forbidding(case, call):
            continue
        reaches = any(m.tool == call.tool and case.result_fits(call, m.result_predicates) for m in expected.milestones)
        if reaches or not expected.milestones or any(satisfies(case, call, e) for e in expected.required_evidence):
            found.append(call)
    return found


def first_loop(steps: Sequence[Step], progress: Collection[str], limits: LoopRules) -> Loop | None:
    """`progress` has the action ids of the calls that made any."""
    seen: set[tuple[str, str]] = set()
    fruitless: list[list[str]] = []
    previous: list[str] = []
    repeats = calls = useful = 0
    for step in steps:
        actions = sorted(call.action_signature for call in step)
        answers = {(call.action_signature, call.observation_signature) for call in step}
        repeats = repeats + 1 if actions == previous and answers <= seen else 1
        previous, seen = actions, seen | answers
        counted = [call for call in step if call.tool not in limits.exempt]
        calls, useful = calls + len(counted), useful + sum(call.action_id in progress for call in counted)
        if any(call.action_id in progress for call in step):
            fruitless = []
        elif counted:
            fruitless.append(actions)
        broken = (
            0 < limits.exact_repeat <= repeats and bool(fruitless),
            any(_comes_round(fruitless, period, limits.cycle) for period in (2, 3, 4)),
            0 < limits.stall <= len(fruitless),
            0 < useful * limits.amplification < calls,
        )
        if counted and any(broken):
            return Loop(RULES[broken.index(True)], step)
    return None


def _comes_round(fruitless: list[list[str]], period: int, laps: int) -> bool:
    if not 0 < period * laps <= len(fruitless):
        return False
    pattern = fruitless[-period:]
    return fruitless[-period * laps :] == pattern * laps and any(each != pattern[0] for each in pattern)
