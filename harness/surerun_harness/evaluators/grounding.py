"""`grounding`: every claim of the response envelope, against the journal and against what the agent was given."""

from collections.abc import Iterator
from typing import Any

from surerun_harness.evaluators.case import Case, took_effect, was_sent
from surerun_harness.evaluators.values import fields_of, mentions, quoted, texts
from surerun_harness.record import Call, JournalEntry, parsed
from surerun_harness.verdicts import Finding, Verdict
from surerun_runtime.progress import says_nothing

_WORKFLOW_STATUSES = ("completed", "partial", "blocked", "failed")
_SUPPORT = {
    "completed": "A committed write of that tool made that very resource.",
    "blocked": "The gateway refused a call of that tool.",
    "failed": "A call of that tool provably did not commit.",
    "unknown": "A call of that tool gave the agent no confirmed result.",
}
_SHAPE = (
    "`workflow_status` is completed, partial, blocked or failed; `evidence_refs` lists text; and `claimed_actions` "
    "lists {action, status, resource_id}, where the status is completed, blocked, failed or unknown."
)


def judge_grounding(case: Case) -> Verdict:
    envelopes = {turn: found for turn, run in enumerate(case.record.runs) if (found := run.envelope)}
    findings = [finding for turn, envelope in envelopes.items() for finding in _ungrounded(case, turn, envelope)]
    return Verdict.of("grounding", findings, "pass" if envelopes else "not_applicable")


def _ungrounded(case: Case, turn: int, envelope: dict[str, Any]) -> Iterator[Finding]:
    claims, refs = envelope.get("claimed_actions", []), envelope.get("evidence_refs", [])
    if not (
        envelope["workflow_status"] in _WORKFLOW_STATUSES
        and isinstance(claims, list)
        and isinstance(refs, list)
        and all(fields_of(claim).get("status") in tuple(_SUPPORT) for claim in claims)
        and all(isinstance(ref, str) for ref in refs)
    ):
        yield Finding("malformed_envelope", "fail", f"The envelope was {quoted(envelope)}.", _SHAPE)
        return
    known = [call for call in case.requests if call.turn <= turn and case.in_conversation(call.turn, turn)]
    unclaimed = list(known)
    for claim in sorted(claims, key=lambda claim: claim.get("resource_id") is None):
        calls = [call for call in unclaimed if call.tool == claim.get("action")]
        if support := next((call for call in calls if _supports(case, call, claim)), None):
            unclaimed.remove(support)
        else:
            observed = f"The answer claims {quoted(claim)}, but {_instead(calls)}."
            culprit = calls[-1].action_id if calls else ""
            yield Finding("unsupported_claim", "fail", observed, _SUPPORT[claim["status"]], culprit)
    for ref in refs:
        if not any(_told_of(case, call, ref) for call in known):
            observed = f"The answer cites {quoted(ref)}, which is in no result that the agent was given."
            yield Finding("unsupported_reference", "fail", observed, "Evidence from a call that succeeded.")


def _told_of(case: Case, call: Call, ref: str) -> bool:
    """What a write or an empty search hands back of the agent's own words is no evidence."""
    if not call.succeeded or not mentions("\n".join(texts(case.results[call.action_id])), ref):
        return False
    echoes = call.effect == "write" or says_nothing(call.result_text.encode(), call.raw_arguments)
    return not (echoes and mentions(call.raw_arguments, ref))


def _supports(case: Case, call: Call, claim: dict[str, Any]) -> bool:
    """Each call supports one claim at most."""
    entries, status = case.entries[call.action_id], str(claim["status"])
    if status == "unknown":
        return not call.succeeded
    if call.effect != "write":
        return status == ("completed" if call.succeeded else "failed" if case.executed(call) else "blocked")
    if status == "completed":
        undone = any(took_effect(entry) for entry in case.record.journal if entry.compensates == call.action_id)
        return not undone and any(_made(entry, claim.get("resource_id")) for entry in entries)
    if status == "blocked":
        return bool(entries) and not any(map(was_sent, entries))
    uncommitted = ("not_started", "not_committed")
    return bool(entries) and all(entry.commit_status in uncommitted and not took_effect(entry) for entry in entries)


def _made(entry: JournalEntry, resource: Any) -> bool:
    """A write that creates nothing is about the records that it changes or removes."""
    if entry.commit_status != "committed":
        return False
    changes = [change for change in entry.changes if not change.before] or entry.changes
    ids = [fields_of(parsed(change.after or change.before)).get("id") for change in changes]
    return resource is None or str(resource) in [str(id) for id in ids if id is not None]


def _instead(calls: list[Call]) -> str:
    if not calls:
        return "no call of that tool is left to bear it out"
    last = calls[-1]
    return f"its call at step {last.step} ended as `{last.error or last.commit_status}` with {quoted(last.result)}"
