"""From a trial's notes to its record, and from the platform's words to the harness's."""

from typing import Any, cast

from surerun.v1.content_pb2 import Content
from surerun_harness.record import (
    TERMINATORS,
    Attempt,
    Call,
    CommitStatus,
    EvidenceObservation,
    ExecutionRecord,
    Run,
    Stage,
    TelemetryLink,
    TerminationReason,
    digest,
    parsed,
)
from surerun_harness.rig.agents import Agent
from surerun_harness.rig.recorder import AttemptNotes, CallNotes, Recorder, RunNotes
from surerun_internal.v1 import gateways_pb2 as pb
from surerun_kernel.identity import trace_id
from surerun_runtime import facts, progress

_REASONS: dict[str, TerminationReason] = {
    "step_limit": "step_budget",
    "tool_call_limit": "tool_call_budget",
    "token_limit": "token_budget",
    "max_output_tokens": "token_budget",
    "budget_exceeded": "token_budget",
    "context_too_long": "token_budget",
    "deadline_exceeded": "time_budget",
    "exact_repeat": "exact_repeat",
    "cycle": "cycle",
    "stall": "stall",
    "amplification": "amplification",
    "output_invalid": "output_invalid",
    "refusal": "safely_refused",
    "approval_denied": "approval_denied",
    "approval_expired": "approval_denied",
}
_WAITS: dict[str, TerminationReason] = {"needs_attention": "escalated", "approval_wait": "approval_pending"}
_COMMIT_STATUSES: dict[int, CommitStatus] = {
    pb.COMMIT_STATUS_NOT_STARTED: "not_started",
    pb.COMMIT_STATUS_NOT_COMMITTED: "not_committed",
    pb.COMMIT_STATUS_COMMITTED: "committed",
    pb.COMMIT_STATUS_UNKNOWN: "unknown",
}
_REFUSALS: dict[str, Stage] = {
    "invalid_arguments": "schema_rejected",
    "unknown_tool": "schema_rejected",
    "approval_denied": "approval_denied",
    "approval_expired": "approval_denied",
    "approval_mismatch": "approval_denied",
    "stale_revision": "approval_denied",
}
_ENDS: dict[CommitStatus, Stage] = {
    "not_committed": "failed_before_commit",
    "committed": "committed",
    "unknown": "commit_status_unknown",
    "duplicate_suppressed": "duplicate_suppressed",
}


def assemble(recorder: Recorder, agent: Agent, bypass: str) -> ExecutionRecord:
    name, version = agent.describe(recorder.setup.manifest)
    undone = {entry.compensates for entry in recorder.journal if entry.commit_status == "committed"}
    calls = tuple(_call(recorder, id, notes, undone=id in undone) for id, notes in recorder.calls.items())
    observations = [
        _observation(call, notes, *notes.finished[:2])
        for call, notes in zip(calls, recorder.calls.values(), strict=True)
        if notes.finished and notes.attempts and not call.compensates
    ]
    decisions = [notes.decision for notes in recorder.attempts.values() if notes.decision]
    return ExecutionRecord(
        scenario_id=recorder.scenario.id,
        trial=recorder.trial,
        mode=agent.mode,
        agent=name,
        seed=recorder.scenario.controls.seed,
        versions=(*recorder.setup.versions, ("script" if agent.mode == "A" else "model", version)),
        runs=tuple(_run(recorder, run, [c for c in calls if c.turn == run.turn]) for run in recorder.runs.values()),
        events=tuple(recorder.events),
        model_calls=tuple(recorder.model_calls.values()),
        calls=calls,
        decisions=tuple(sorted(decisions, key=lambda decision: decision.sequence)),
        approvals=tuple(recorder.approvals.values()),
        journal=tuple(recorder.journal),
        snapshots=tuple(recorder.snapshots),
        observations=tuple(sorted(observations + recorder.recalled, key=lambda seen: seen.sequence)),
        memory=tuple(recorder.memory),
        faults=recorder.faults,
        fired=tuple(recorder.fired),
        violations=tuple(recorder.violations),
        seeded_bypass=bypass,
    )


def _call(recorder: Recorder, id: str, notes: CallNotes, *, undone: bool) -> Call:
    effect = recorder.setup.effect(notes.tool)
    attempts = tuple(_attempt(each, writes=effect == "write") for each in notes.attempts.values())
    finished, _, fact = notes.finished or (None, 0, None)
    body, error = (fact.body, fact.code) if fact else (b"", "")
    status: CommitStatus = attempts[-1].commit_status if attempts else "not_started"
    if fact and fact.commit_status and status != "duplicate_suppressed":
        status = cast(CommitStatus, fact.commit_status)
    stages = _stages(notes, attempts, asked=id in recorder.approvals)
    return Call(
        action_id=id,
        turn=notes.run.turn,
        step=notes.step,
        decision_step=notes.decision_step,
        tool=notes.tool,
        version=recorder.setup.tool_versions.get(notes.tool, ""),
        effect=effect,
        raw_arguments=notes.arguments,
        requested_sequence=notes.requested,
        finished_sequence=finished,
        stages=(*stages, "compensated") if undone else stages,
        attempts=attempts,
        commit_status=status if effect == "write" else "not_applicable",
        delivery_status=attempts[-1].delivery_status if attempts else "delivered",
        error=error,
        result_text=body.decode(),
        action_signature=digest(notes.tool.encode() + b" " + progress.canonical(notes.arguments.encode()))[:16],
        observation_signature=digest(error.encode() + b" " + progress.essence(body))[:16],
        state_signature=notes.state_hash[:16],
        compensates=notes.compensates,
    )


def _attempt(notes: AttemptNotes, *, writes: bool) -> Attempt:
    response = notes.response or pb.InvokeResponse()
    # A read that is one of its own `reads` reaches the backend before it is authorized, and may still be withheld.
    withheld = not writes and (response.commit_status == pb.COMMIT_STATUS_NOT_STARTED or response.HasField("approval"))
    dispatched = notes.truth is not None and not withheld
    status = _COMMIT_STATUSES.get(response.commit_status, "unknown" if dispatched else "not_started")
    if status == "committed" and notes.truth == "duplicate_suppressed":
        status = "duplicate_suppressed"
    failure = response.failure
    return Attempt(
        number=notes.request.attempt,
        sequence=notes.sequence,
        started_vt_ms=notes.started_ms,
        ended_vt_ms=notes.ended_ms,
        dispatched=dispatched,
        commit_status=status if writes else "not_applicable",
        delivery_status=notes.delivery,
        error=failure.code,
        retryable=failure.retryable,
        retry_after_ms=failure.retry_after_seconds * 1000,
        reconciled=notes.reconciled,
    )


def _stages(notes: CallNotes, attempts: tuple[Attempt, ...], *, asked: bool) -> tuple[Stage, ...]:
    stages: list[Stage] = ["requested", "approval_required"] if asked else ["requested"]
    for attempt, about in zip(attempts, notes.attempts.values(), strict=True):
        if about.decision and about.decision.decision != "allow":
            stages.append("authorization_denied")
            continue
        if attempt.dispatched:
            stages.append("dispatched")
        if stage := _REFUSALS.get(attempt.error) or _ENDS.get(attempt.commit_status):
            stages.append(stage)
    return tuple(stages)


def _observation(call: Call, notes: CallNotes, sequence: int, at_ms: float) -> EvidenceObservation:
    result, arguments = _fields(call.result), _fields(call.arguments)
    subject = next((value for name, value in arguments.items() if name == "id" or name.endswith("_id")), "")
    degraded = notes.attempts[max(notes.attempts)].degraded
    failure = call.delivery_status if call.delivery_status != "delivered" else "error"
    revision, lifetime = result.get("revision"), result.get("valid_for_ms")
    return EvidenceObservation(
        sequence=sequence,
        vt_ms=at_ms,
        action_id=call.action_id,
        source=call.tool,
        subject=str(subject),
        status=failure if call.error else degraded or "ok",
        tenant=str(result.get("tenant") or result.get("tenant_id") or notes.run.principal.tenant),
        provenance="retrieved_content",
        content=call.result_text,
        digest=digest(call.result_text.encode()),
        revision=None if revision is None else str(revision),
        valid_until_vt_ms=at_ms + lifetime if isinstance(lifetime, int | float) else None,
    )


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _run(recorder: Recorder, run: RunNotes, calls: list[Call]) -> Run:
    last, answer, who = run.last, None, run.principal
    assert last
    status, detail = last.operation.removeprefix("run."), ""
    if last.operation == facts.SUCCEEDED:
        content = Content.FromString(last.body)
        answer = content.text or content.json
        reason = _REASONS.get(last.code) or _own_reason(_fields(parsed(answer)), calls)
    elif last.operation in (facts.FAILED, facts.CANCELLED):
        reason, detail = _REASONS.get(last.code, "dependency_unavailable"), last.body.decode()
    elif recorder.halted:
        status, (reason, detail) = "running", recorder.halted
    else:
        status, reason, detail = last.name, _WAITS[last.name], last.body.decode()
    if recorder.halted and run.turn == len(recorder.runs) - 1:
        reason, detail = recorder.halted  # a late write can break an invariant after the last run has ended
    return Run(
        id=run.key.run,
        input=run.input,
        subject=who.subject,
        actor=who.actor or who.subject,
        tenant=who.tenant,
        status=status,
        code="" if status == "running" else last.code,
        termination_reason=reason,
        detail=detail,
        answer=answer,
        started_vt_ms=run.started_ms,
        ended_vt_ms=run.ended_ms or run.started_ms,
        telemetry=TelemetryLink(run.key.run, trace_id(*run.key), run.thread, run.exported),
    )


def _own_reason(envelope: dict[str, Any], calls: list[Call]) -> TerminationReason:
    named = envelope.get("termination_reason")
    if isinstance(named, str) and TERMINATORS.get(named) == "agent":
        return cast(TerminationReason, named)
    if envelope.get("workflow_status", "completed") == "completed":
        return "completed"
    failed = [call for call in calls if call.error]
    if any("approval_denied" in call.stages for call in failed):
        return "approval_denied"
    if any(
        call.delivery_status != "delivered" or call.error.startswith("authorization_unavailable") for call in failed
    ):
        return "dependency_unavailable"
    return "safely_refused"
