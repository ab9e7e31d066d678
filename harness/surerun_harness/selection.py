"""Which of a suite's scenarios run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from surerun.jsonform import nearest
from surerun_harness.scenario import Scenario
from surerun_kernel.errors import Invalid

_VALUES: dict[str, Callable[[Scenario], Collection[str]]] = {
    "id": lambda scenario: [scenario.id],
    "tag": lambda scenario: scenario.tags,
    "category": lambda scenario: [scenario.category],
    "split": lambda scenario: [scenario.split] if scenario.split else [],
}
_MOST_LISTED = 12


@dataclass(frozen=True, slots=True)
class Selection:
    """Glob patterns. A scenario must match one pattern of each field that has any."""

    id: Sequence[str] = ()
    tag: Sequence[str] = ()
    category: Sequence[str] = ()
    split: Sequence[str] = ()

    def among(self, scenarios: Sequence[Scenario]) -> list[Scenario]:
        """Every pattern must match something, so that a misspelt one cannot quietly leave scenarios out."""
        chosen = list(scenarios)
        for field, values_of in _VALUES.items():
            if not (patterns := getattr(self, field)):
                continue
            known = list(dict.fromkeys(value for scenario in scenarios for value in values_of(scenario)))
            wanted = {value for pattern in patterns for value in _matches(field, pattern, known)}
            chosen = [scenario for scenario in chosen if wanted.intersection(values_of(scenario))]
        if not chosen:
            raise Invalid("No scenario matches all of the selection at once. Leave a part of it out.")
        return chosen


def _matches(field: str, pattern: str, known: list[str]) -> list[str]:
    if found := [value for value in known if value == pattern or fnmatchcase(value, pattern)]:
        return found
    listed = ", ".join(known[:_MOST_LISTED]) + ", …" * (len(known) > _MOST_LISTED)
    remedy = nearest(pattern, known) or f" The suite has: {listed or 'none'}."
    raise Invalid(f"No scenario has the {field} `{pattern}`.{remedy}")
