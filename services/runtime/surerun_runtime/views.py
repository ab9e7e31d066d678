"""A run and its events as the public API shows them."""

import orjson

from surerun.v1.runs_pb2 import Run, RunEvent, Usage
from surerun_internal.v1.runtime_pb2 import Admission
from surerun_kernel.events.chain import Event
from surerun_kernel.statuses import ENDED, STATUS_NUMBERS
from surerun_runtime import facts

_HAVE_A_REASON = {
    facts.CLAIMED,
    facts.STOPPING,
    facts.SUCCEEDED,
    facts.FAILED,
    facts.CANCELLED,
    facts.LIMITED,
    facts.APPROVAL_DECIDED,
    facts.TOOL_RESOLVED,
}


def run_view(last: Event, admitted_at: int) -> Run:
    """Every event describes the run after it, so the last one is enough."""
    envelope, body = last.envelope, last.body or b""
    payload = envelope["payload"]
    run = Run(
        id=envelope["entity_key"],
        app=payload["app"],
        release=payload["release"],
        status=STATUS_NUMBERS[payload["status"]],
        next_step=payload["next_step"],
        usage=Usage(
            input_tokens=payload["total_input_tokens"],
            output_tokens=payload["total_output_tokens"],
            cost_usd=payload["total_cost_usd"],
            pending_usd=payload["total_pending_usd"],
        ),
        stop_reason=payload["code"] if payload["status"] in ENDED else "",
    )
    run.created_at.FromMicroseconds(admitted_at)
    run.updated_at.FromMicroseconds(envelope["occurred_at"])
    if envelope["operation"] == facts.SUCCEEDED and body:
        run.output.MergeFromString(body)
    elif envelope["operation"] in (facts.FAILED, facts.CANCELLED, facts.WAITING) and body:
        run.error.code, run.error.message = payload["code"], body.decode()
    return run


def event_view(event: Event) -> RunEvent:
    envelope = event.envelope
    payload, operation = envelope["payload"], envelope["operation"]
    view = RunEvent(
        sequence=envelope["revision"],
        type=operation,
        status=STATUS_NUMBERS[payload["status"]],
        step=payload["step"],
        attempt=payload["attempt"],
        epoch=payload["epoch"],
        commit_status=payload["commit_status"],
        name="" if operation == facts.WAITING else payload["name"],
        reason=payload["code"] if operation in _HAVE_A_REASON else "",
    )
    view.occurred_at.FromMicroseconds(envelope["occurred_at"])
    if payload["started_at"]:
        view.started_at.FromMicroseconds(payload["started_at"])
    if operation in (facts.MODEL_COMPLETED, facts.MODEL_FAILED):
        view.usage.input_tokens, view.usage.output_tokens = payload["input_tokens"], payload["output_tokens"]
        view.usage.cost_usd, view.usage.pending_usd = payload["cost_usd"], payload["pending_usd"]
    if event.body is not None:
        _show_body(view, payload["code"], event.body)
    return view


def _show_body(view: RunEvent, code: str, body: bytes) -> None:
    match view.type:
        case facts.QUEUED:
            admission = Admission.FromString(body)
            view.content.CopyFrom(admission.input)
            view.name, view.step = admission.fork.run, admission.fork.step
        case facts.SUCCEEDED:
            view.content.MergeFromString(body)
        case facts.MODEL_COMPLETED:
            message = orjson.loads(body)
            view.content.text = message.get("content") or ""
            for step, call in enumerate(message.get("tool_calls") or (), view.step + 1):
                view.tool_calls.add(step=step, name=call["function"]["name"], arguments=call["function"]["arguments"])
        case facts.MODEL_FAILED:
            failure = orjson.loads(body)
            view.content.text, view.error.code, view.error.message = failure["text"], code, failure["error"]
        case facts.TOOL_COMPLETED if not code:
            view.content.text, view.untrusted = body.decode(), True
        case facts.MEMORY_RECALLED:
            view.content.text = body.decode()
        case facts.APPROVAL_REQUESTED:
            view.approval = body.decode()
        case facts.COMPENSATION_STARTED:
            view.content.json = f'{{"undoes": {int(body)}}}'
        case _ if body and code:
            view.error.code, view.error.message = code, body.decode()
