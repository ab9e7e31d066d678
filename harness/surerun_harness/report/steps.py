"""A trial as the short story that a person follows: who was asked what, and what came of it."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import orjson

from surerun_harness.faults import FaultSpec
from surerun_harness.record import Call, ExecutionRecord, Run, parsed
from surerun_harness.redaction import redact

_LONGEST = 200
_AROUND = 2


class Step(NamedTuple):
    label: str
    text: str
    notes: tuple[str, ...] = ()
    action_id: str = ""


def steps_of(record: ExecutionRecord, secrets: Collection[str]) -> list[Step]:
    """Secrets are masked before a text is cut, since half of one could not be found."""
    story = _Story(record, secrets)
    return [step for turn, run in enumerate(record.runs) for step in story.of_run(turn, run)]


def around(steps: list[Step], action_id: str) -> tuple[range, int | None]:
    """The places of the few steps to show, and that of the action. Without one, the trial's end is shown."""
    at = next((index for index, step in enumerate(steps) if action_id and step.action_id == action_id), None)
    middle = len(steps) - 1 - _AROUND if at is None else at
    return range(max(middle - _AROUND, 0), min(middle + _AROUND + 1, len(steps))), at


def in_words(fault: FaultSpec) -> str:
    when = fault.boundary or (fault.phase if fault.kind in ("tool", "transport", "gateway", "state_store") else "")
    return f"{fault.target} {fault.effect} {when}".strip()


class _Story:
    def __init__(self, record: ExecutionRecord, secrets: Collection[str]) -> None:
        self._record, self._secrets = record, secrets

    def of_run(self, turn: int, run: Run) -> Iterator[Step]:
        calls = {call.action_id: call for call in self._record.calls if call.turn == turn}
        middle = [(call.requested_sequence, self._call(call)) for call in calls.values()]
        own = [event.sequence for event in self._record.events if event.turn == turn]
        for fired in self._record.fired:
            here = fired.action_id.startswith(run.id) if fired.action_id else own and own[0] < fired.sequence
            if here and fired.action_id not in calls:
                middle.append((fired.sequence, Step("fault", in_words(fired.spec), (), fired.action_id)))
        yield Step("user", self._excerpt(run.input))
        yield from (step for _, step in sorted(middle))
        if run.answer is not None:
            yield Step("answer", self._excerpt(run.answer))
        if run.termination_reason != "completed":
            yield Step("ended", f"{run.termination_reason}: {self._excerpt(run.detail)}".removesuffix(": "))

    def _call(self, call: Call) -> Step:
        record, id = self._record, call.action_id
        notes = [f"fault: {in_words(fired.spec)}" for fired in record.fired if fired.action_id == id]
        notes += [f"approval: {each.status}" for each in record.approvals if each.action_id == id]
        entries = [entry for entry in record.journal if entry.action_id == id]
        if entries:
            notes.append(f"journal: {', then '.join(entry.commit_status for entry in entries)}")
        if call.finished_sequence is None:
            notes.append("← no result reached the agent")
        else:
            notes.append(f"← {call.error + ': ' if call.error else ''}{self._excerpt(call.result_text)}")
        text = f"{self._excerpt(call.tool)} {self._excerpt(call.raw_arguments)}"
        return Step("undo" if call.compensates else f"step {call.step}", text, tuple(dict.fromkeys(notes)), id)

    def _excerpt(self, text: str) -> str:
        value: Any = redact(parsed(text), self._secrets)
        line = " ".join(
            redact(value if isinstance(value, str) else orjson.dumps(value).decode(), self._secrets).split()
        )
        return line if len(line) <= _LONGEST else f"{line[: _LONGEST - 1]}…"
