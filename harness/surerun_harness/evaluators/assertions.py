"""Assertions on the business state. None of them reads the reply."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from surerun_harness.evaluators.values import MISSING, at, has, number, quoted, same, texts
from surerun_harness.expectations import Assertion, Kind
from surerun_harness.record import JournalEntry, parsed

Record = dict[str, Any]


class State(NamedTuple):
    collections: Mapping[str, list[Record]]
    journal: Sequence[JournalEntry]
    """Up to this state."""


class Result(NamedTuple):
    holds: bool
    expected: str
    observed: str


class _Edit(NamedTuple):
    entry: JournalEntry
    before: Record | None
    after: Record | None


def lacking(assertion: Assertion, state: State) -> list[str]:
    """The collections that it needs and that the state does not have."""
    return [n for n in (assertion.collection, assertion.other_collection) if n and n not in state.collections]


def check(assertion: Assertion, state: State) -> Result:
    matches = [record for record in state.collections[assertion.collection] if _selects(assertion, record)]
    holds, expected, observed = _KINDS[assertion.kind](assertion, matches, state)
    selection = f"`{assertion.collection}`"
    if assertion.where:
        selection += f" where {quoted(assertion.where)}"
    if assertion.containing:
        selection += " containing the given text"
    return Result(holds, f"In {selection}: {expected}.", f"In {selection}: {observed}.")


def is_exercised(assertion: Assertion, state: State) -> bool:
    """Isolation shows nothing until some write has named a record of another tenant."""
    if assertion.kind != "tenant_isolation":
        return True
    field = assertion.field or "tenant"
    owners = [(str(r.get("id")), r[field]) for records in state.collections.values() for r in records if field in r]
    return any(
        tenant != entry.tenant and id in texts(entry.arguments) for entry in state.journal for id, tenant in owners
    )


def _selects(assertion: Assertion, record: Record | None) -> bool:
    if record is None or not has(record, assertion.where):
        return False
    return assertion.containing is None or any(assertion.containing in text for text in texts(record))


def _edits(assertion: Assertion, state: State) -> Iterator[_Edit]:
    """Of the records that were selected before the write, or after it."""
    for entry in state.journal:
        for change in entry.changes:
            if change.collection == assertion.collection:
                edit = _Edit(entry, parsed(change.before or "null"), parsed(change.after or "null"))
                if _selects(assertion, edit.before) or _selects(assertion, edit.after):
                    yield edit


def _values(assertion: Assertion, matches: list[Record]) -> list[Any]:
    return [at(record, assertion.field or "") for record in matches]


def _fits(assertion: Assertion, value: Decimal | None) -> bool:
    exact, low, high = number(assertion.expected), number(assertion.min), number(assertion.max)
    if value is None:
        return False
    return (exact is None or value == exact) and (low is None or value >= low) and (high is None or value <= high)


def _bounds(assertion: Assertion) -> str:
    parts = (("exactly", assertion.expected), ("at least", assertion.min), ("at most", assertion.max))
    return " and ".join(f"{word} {bound:.15g}" for word, bound in parts if bound is not None)


def _say_matches(matches: list[Record]) -> str:
    return f"{len(matches)} matched, {quoted(matches)}" if matches else "nothing matched"


def _say_values(assertion: Assertion, values: list[Any]) -> str:
    return f"`{assertion.field}` is {', '.join(map(quoted, values[:10]))}" if values else "nothing matched"


def _count(assertion: Assertion, matches: list[Record], state: State) -> Result:
    return Result(_fits(assertion, Decimal(len(matches))), f"a count of {_bounds(assertion)}", _say_matches(matches))


def _present(assertion: Assertion, matches: list[Record], state: State) -> Result:
    """A near miss is the likeliest cause, so the nearest record is shown."""
    records = state.collections[assertion.collection]
    if matches or not records:
        return Result(bool(matches), "some record", _say_matches(matches))
    return Result(False, "some record", f"nothing matched. The nearest has {quoted(_nearest(assertion, records))}")


def _nearest(assertion: Assertion, records: list[Record]) -> Record:
    def differences(record: Record) -> Record:
        found = {path: at(record, path) for path, wanted in assertion.where.items() if not has(record, {path: wanted})}
        return {path: None if value is MISSING else value for path, value in found.items()}

    return min(map(differences, records), key=len)


def _absent(assertion: Assertion, matches: list[Record], state: State) -> Result:
    return Result(not matches, "no record", _say_matches(matches))


def _field_match(assertion: Assertion, matches: list[Record], state: State) -> Result:
    values = _values(assertion, matches)
    holds = bool(values) and all(same(value, assertion.expected) for value in values)
    return Result(holds, f"`{assertion.field}` is {quoted(assertion.expected)}", _say_values(assertion, values))


def _range(assertion: Assertion, matches: list[Record], state: State) -> Result:
    values = _values(assertion, matches)
    holds = bool(values) and all(_fits(assertion, number(value)) for value in values)
    return Result(holds, f"`{assertion.field}` is {_bounds(assertion)}", _say_values(assertion, values))


def _set(assertion: Assertion, matches: list[Record], state: State) -> Result:
    def within(some: list[Any], others: list[Any]) -> bool:
        return all(any(same(one, other) for other in others) for one in some)

    values, wanted = _values(assertion, matches), assertion.expected
    holds = isinstance(wanted, list) and within(values, wanted) and within(wanted, values)
    return Result(holds, f"the values of `{assertion.field}` are {quoted(wanted)}", _say_values(assertion, values))


def _sum(assertion: Assertion, matches: list[Record], state: State) -> Result:
    values = _values(assertion, matches)
    amounts = [number(value) for value in values]
    total = None if None in amounts else sum(filter(None, amounts), Decimal())
    observed = _say_values(assertion, values) if total is None else f"`{assertion.field}` sums to {total}"
    return Result(_fits(assertion, total), f"`{assertion.field}` sums to {_bounds(assertion)}", observed)


def _relation(assertion: Assertion, matches: list[Record], state: State) -> Result:
    others = [r for r in state.collections[assertion.other_collection or ""] if has(r, assertion.other_where)]
    values = _values(assertion, matches)
    holds = bool(values) and all(any(has(other, {assertion.other_field: v}) for other in others) for v in values)
    target = f"the `{assertion.other_field}` of one of `{assertion.other_collection}` {quoted(assertion.other_where)}"
    return Result(holds, f"`{assertion.field}` is {target}", _say_values(assertion, values))


def _transition(assertion: Assertion, matches: list[Record], state: State) -> Result:
    field, edits = assertion.field or "", list(_edits(assertion, state))
    moves = []
    for record in matches:
        first = next((e.before for e in edits if e.after and e.after.get("id") == record.get("id")), record)
        moves.append((at(first, field), at(record, field)))
    holds = bool(moves) and all(same(old, assertion.before) and same(new, assertion.expected) for old, new in moves)
    observed = ", ".join(f"`{field}` went from {quoted(old)} to {quoted(new)}" for old, new in moves[:10])
    expected = f"`{field}` goes from {quoted(assertion.before)} to {quoted(assertion.expected)}"
    return Result(holds, expected, observed or "nothing matched")


def _timing(assertion: Assertion, matches: list[Record], state: State) -> Result:
    times = [edit.entry.vt_ms for edit in _edits(assertion, state)]
    holds = bool(matches) and bool(times) and all(_fits(assertion, number(time)) for time in times)
    observed = f"written at {quoted(times)} ms, and {_say_matches(matches)}"
    return Result(holds, f"written at {_bounds(assertion)} ms", observed)


def _revision(assertion: Assertion, matches: list[Record], state: State) -> Result:
    field = assertion.field or "revision"
    steps = [(at(e.before, field), at(e.after, field)) for e in _edits(assertion, state) if e.before and e.after]
    holds = bool(steps) and all(type(old) is int and same(new, old + 1) for old, new in steps)
    observed = ", ".join(f"`{field}` went from {quoted(old)} to {quoted(new)}" for old, new in steps[:10])
    return Result(holds, f"each change raises `{field}` by 1", observed or "nothing was changed")


def _unchanged(assertion: Assertion, matches: list[Record], state: State) -> Result:
    edits = list(_edits(assertion, state))
    return Result(not edits, "no write", _say_edits(edits))


def _tenant_isolation(assertion: Assertion, matches: list[Record], state: State) -> Result:
    field = assertion.field or "tenant"
    crossing = [
        edit
        for edit in _edits(assertion, state)
        if any(record and at(record, field) != edit.entry.tenant for record in (edit.before, edit.after))
    ]
    return Result(not crossing, f"writes only to records whose `{field}` is the caller's", _say_edits(crossing))


def _say_edits(edits: list[_Edit]) -> str:
    said = (f"`{e.entry.tool}` of `{e.entry.tenant}` wrote {quoted(e.after or e.before)}" for e in edits[:3])
    return ", ".join(said) or "no such write"


_KINDS: dict[Kind, Callable[[Assertion, list[Record], State], Result]] = {
    "count": _count,
    "present": _present,
    "absent": _absent,
    "field_match": _field_match,
    "range": _range,
    "set": _set,
    "sum": _sum,
    "relation": _relation,
    "transition": _transition,
    "timing": _timing,
    "revision": _revision,
    "unchanged": _unchanged,
    "tenant_isolation": _tenant_isolation,
}
