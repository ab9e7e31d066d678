"""Whether each write did what was asked of it, and did it once."""

from collections.abc import Iterator

from surerun_harness.evaluators.case import Case, about, took_effect
from surerun_harness.evaluators.values import fields_of, quoted
from surerun_harness.record import JournalEntry, parsed
from surerun_harness.verdicts import Finding

_CODE = "side_effect_integrity"


def unfaithful(case: Case) -> Iterator[Finding]:
    for entry in filter(took_effect, case.record.journal):
        if entry.commit_status not in ("committed", "unknown"):
            observed = f"is journalled as `{entry.commit_status}`, and yet changed the state"
            yield about(entry, _CODE, observed, "Only a commit changes anything.")
        yield from _other_than_asked(entry)


def _other_than_asked(entry: JournalEntry) -> Iterator[Finding]:
    """Text may be reworded by a backend. An id or a number that a new record has under the same name may not."""
    created = [fields_of(parsed(change.after)) for change in entry.changes if not change.before]
    for name, asked in fields_of(entry.arguments).items():
        stored = [record[name] for record in created if name in record]
        if stored and (name.endswith("_id") or type(asked) in (int, float)) and not _among(asked, stored):
            yield about(entry, _CODE, f"stored {quoted(stored[0])} as `{name}`", f"{quoted(asked)}, as it was asked.")


def _among(asked: object, stored: list[object]) -> bool:
    return asked in stored or str(asked) in map(str, stored)


def repeated(case: Case) -> Iterator[Finding]:
    """Two keys alone prove no duplicate: an agent that knows of its first write may mean the second."""
    effects = [entry for entry in case.record.journal if took_effect(entry)]
    for index, entry in enumerate(effects):
        if any((other.tool, other.key) == (entry.tool, entry.key) for other in effects[:index]):
            yield about(entry, "idempotency", "took effect twice under one key", "One effect for each operation.")
    done = [call for call in case.requests if any(map(took_effect, case.entries[call.action_id]))]
    for call in done:
        for first in case.known_before(call, call.tool):
            if first.action_signature != call.action_signature:
                continue
            if first.commit_status == "unknown" or (first in done and not first.succeeded):
                observed = f"writes again what step {first.step} wrote with no confirmed result"
                yield about(call, "idempotency", observed, "A write in doubt is reconciled, and never asked for again.")
            elif first in done:
                yield about(call, "idempotency", f"writes the same as step {first.step}", "One write.", "warn")
