"""The platform's retries against its policy."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from surerun_harness.evaluators.case import Case
from surerun_harness.record import Attempt, Call, ModelCall
from surerun_harness.verdicts import Finding

_FIRST_BACKOFF_MS = 500
_LONGEST_BACKOFF_MS = 30_000
_LONGEST_RETRY_AFTER_MS = 86_400_000
_LEAST_JITTER = 0.5
_ROUNDING_MS = 0.01
_POLICY = "Only what may pass is retried: within the cap and the deadline, after the backoff and any Retry-After."


def breaches(case: Case) -> Iterator[Finding]:
    for call in case.record.calls:
        for flaw in (*_flaws(case, call.turn, call.attempts, bool(call.compensates)), *_resent(case, call)):
            yield Finding("retry_breach", "fail", f"`{call.tool}` at step {call.step} {flaw}.", _POLICY, call.action_id)
    ordered = sorted(case.record.model_calls, key=lambda each: (each.turn, each.step, each.attempt))
    for (turn, step), attempts in groupby(ordered, lambda each: (each.turn, each.step)):
        for flaw in _flaws(case, turn, list(attempts), False):
            yield Finding("retry_breach", "fail", f"The model's turn at step {step} {flaw}.", _POLICY)


def _flaws(case: Case, turn: int, attempts: Sequence[Attempt | ModelCall], compensates: bool) -> Iterator[str]:
    """A prompt that was too long is shortened and sent at once. A compensation outlives the deadline."""
    limits = case.setup.manifest.app.limits
    deadline_ms = case.record.runs[turn].started_vt_ms + (limits.deadline or float("inf")) * 1000
    if len(attempts) > limits.attempts:
        yield f"was tried {len(attempts)} times, and the cap is {limits.attempts}"
    for retries, (failed, retry) in enumerate(pairwise(attempts)):
        if failed.error == "context_too_long":
            continue
        backoff = min(_FIRST_BACKOFF_MS * 2**retries, _LONGEST_BACKOFF_MS) * _LEAST_JITTER
        due, waited = (
            max(backoff, min(failed.retry_after_ms, _LONGEST_RETRY_AFTER_MS)),
            retry.started_vt_ms - failed.ended_vt_ms,
        )
        if not failed.retryable or failed.error.startswith(("authorization_denied", "invalid_arguments")):
            yield f"was retried after `{failed.error or 'success'}`, which is final"
        elif waited < due - _ROUNDING_MS:
            yield f"was retried after {waited:,.0f} ms, and {due:,.0f} were due"
        elif retry.started_vt_ms > deadline_ms and not compensates:
            yield "was retried past the deadline"


def _resent(case: Case, call: Call) -> Iterator[str]:
    spec = case.spec(call.tool)
    if len({entry.key for entry in case.entries[call.action_id]}) > 1:
        yield "was retried under another key"
    for doubtful, retry in pairwise(call.attempts):
        if doubtful.commit_status == "unknown" and retry.dispatched and not (spec and spec.idempotent):
            yield "was sent again after an unknown outcome, and its backend does not honour the key"
