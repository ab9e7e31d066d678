"""The loop rules: telling a run that is going nowhere from one that is working hard.

A call makes progress when it succeeds with something to say, and the run has not had that answer to that call before.
Both are compared by signature, which leaves out what changes by itself: key order, case, spacing, times and ids.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from surerun_kernel.definitions.apps import LoopRules

_INCIDENTAL = re.compile(
    rb"\d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.]*"
    rb"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    rb'|"(?:(?:request|trace|span|correlation)_?id|timestamp|took|(?:elapsed|duration|latency)_?ms)":[^,}]*'
)
_NOTHING_FOUND = re.compile(rb"\b(?:no (?:results?|match(?:es|ing)?|hits)|not(?:hing)? found)\b", re.IGNORECASE)
_SHORT = 300
_PERIODS = (2, 3, 4)


class Observation(NamedTuple):
    name: str
    arguments: str
    result: bytes
    failed: bool
    write: bool


class _Mark(NamedTuple):
    """One turn's calls."""

    actions: tuple[int, ...]
    names: frozenset[str]
    repeats: int
    """How many turns in a row, up to this one, made these calls and learnt nothing after the first."""
    progress: bool


@dataclass(slots=True)
class Trail:
    _marks: list[_Mark] = field(default_factory=list)
    _first_results: dict[int, bytes] = field(default_factory=dict)
    """Signing a result is put off until its call is repeated, which most never are."""
    _signatures: dict[int, set[int]] = field(default_factory=dict)
    _calls: Counter[str] = field(default_factory=Counter)
    _useful_calls: Counter[str] = field(default_factory=Counter)

    def add(self, turn: list[Observation]) -> None:
        actions, novel, useful = [], False, False
        for seen in turn:
            actions.append(action := hash((seen.name, canonical(seen.arguments.encode()))))
            self._calls[seen.name] += 1
            if self._is_new(action, seen):
                novel = True
                if not seen.failed and (seen.write or not says_nothing(seen.result, seen.arguments)):
                    useful = True
                    self._useful_calls[seen.name] += 1
        same = tuple(sorted(actions))
        repeats = self._marks[-1].repeats + 1 if self._marks and self._marks[-1].actions == same and not novel else 1
        self._marks.append(_Mark(same, frozenset(seen.name for seen in turn), repeats, useful))

    def _is_new(self, action: int, seen: Observation) -> bool:
        if (first := self._first_results.get(action)) is None:
            self._first_results[action] = seen.result
            return True
        if (known := self._signatures.get(action)) is None:
            known = self._signatures[action] = {_signature(first)}
        signature = _signature(seen.result)
        is_new = signature not in known
        known.add(signature)
        return is_new

    def broken_rule(self, rules: LoopRules) -> tuple[str, str] | None:
        """The first rule, in their order of precedence, that the latest turn breaks, with what to say of it."""
        if not self._marks or self._marks[-1].names <= set(rules.exempt):
            return None
        if not self._marks[-1].progress and (rule := self._going_round(rules)):
            return rule
        return self._amplifying(rules) if rules.amplification else None

    def _amplifying(self, rules: LoopRules) -> tuple[str, str] | None:
        names = self._calls.keys() - rules.exempt
        calls, useful = sum(self._calls[name] for name in names), sum(self._useful_calls[name] for name in names)
        if useful and calls / useful > rules.amplification:
            return "amplification", f"Only {useful} of {calls} calls made progress."
        return None

    def _going_round(self, rules: LoopRules) -> tuple[str, str] | None:
        if 0 < rules.exact_repeat <= self._marks[-1].repeats:
            return "exact_repeat", f"The same call got the same result {rules.exact_repeat} times in a row."
        fruitless = []
        for mark in reversed(self._marks):
            if mark.progress:
                break
            if not mark.names <= set(rules.exempt):
                fruitless.append(mark.actions)
        for period in _PERIODS if rules.cycle else ():
            pattern = fruitless[:period]
            lap = fruitless[: period * rules.cycle]
            if len(lap) == period * rules.cycle and lap == pattern * rules.cycle and len(set(pattern)) > 1:
                return "cycle", f"A pattern of {period} turns came round {rules.cycle} times without progress."
        if 0 < rules.stall <= len(fruitless):
            return "stall", f"{rules.stall} turns in a row made no progress."
        return None


def canonical(data: bytes) -> bytes:
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        data = orjson.dumps(orjson.loads(data), option=orjson.OPT_SORT_KEYS)
    return b"".join(data.lower().split())


def essence(result: bytes) -> bytes:
    return _INCIDENTAL.sub(b"", canonical(result))


def _signature(result: bytes) -> int:
    return hash(essence(result))


def says_nothing(result: bytes, arguments: str) -> bool:
    if len(result) > _SHORT:
        return False
    try:
        value = orjson.loads(result)
    except orjson.JSONDecodeError:
        return not result.strip() or bool(_NOTHING_FOUND.search(result))
    return _is_empty(value, arguments)


def _is_empty(value: Any, arguments: str) -> bool:
    """Such as `[]`, or `{"query": "as asked", "results": [], "count": 0}`. A lone 0 or false is an answer."""
    if not isinstance(value, dict):
        return value in ("", [], None)
    blanks = [key for key, item in value.items() if _is_empty(item, arguments)]
    if not blanks:
        return not value
    asked = []
    with suppress(orjson.JSONDecodeError, AttributeError):
        asked = list(orjson.loads(arguments).values())
    return all(key in blanks or not item or item in asked for key, item in value.items())
