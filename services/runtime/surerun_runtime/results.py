"""From the model's answer to the run's result: checked against the output schema, and approved if it must be."""

import json
import re
from typing import Any

from surerun import jsonform
from surerun.v1.content_pb2 import Content
from surerun_kernel import json_schemas
from surerun_kernel.definitions.manifest import Manifest
from surerun_runtime import facts
from surerun_runtime.facts import Fact
from surerun_runtime.state import Answer, RunState

_STOP_REASONS = {"length": "max_output_tokens", "refusal": "refusal"}
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def conclude(state: RunState, manifest: Manifest, answer: Answer) -> Fact:
    if state.approved is not None:
        return _publish(state, manifest, answer, json.loads(state.approved)["output"])
    output: Any = answer.text
    if validator := manifest.output_validator:
        try:
            output = jsonform.parse(_unfenced(answer.text))
            problems = json_schemas.misfit(validator, output)
        except ValueError as error:
            problems = str(error)
        if problems:
            return _reject(state, manifest, answer, problems)
    if manifest.app.approval == "required":
        return Fact(facts.RESULT_HELD, json.dumps({"output": output}).encode(), step=state.turn.number)
    return _succeed(state, manifest, answer, output)


def _publish(state: RunState, manifest: Manifest, answer: Answer, output: Any) -> Fact:
    """Whoever approved the result may have edited it."""
    if validator := manifest.output_validator:
        if problems := json_schemas.misfit(validator, output):
            return facts.stop("output_invalid", f"The approved result does not fit `output_schema`: {problems}.")
    elif not isinstance(output, str):
        output = jsonform.dumps(output)
    return _succeed(state, manifest, answer, output)


def _unfenced(text: str) -> str:
    fenced = _FENCED.fullmatch(text.strip())
    return fenced[1] if fenced else text


def _reject(state: RunState, manifest: Manifest, answer: Answer, problems: str) -> Fact:
    limits = manifest.app.limits
    if state.repairs < limits.repairs and state.turn.number <= limits.steps:
        return Fact(facts.OUTPUT_REJECTED, problems.encode(), "output_invalid", state.turn.number - 1)
    cut = " It was cut at `limits.max_output_tokens`." if answer.finish_reason == "length" else ""
    return facts.stop("output_invalid", f"The answer does not fit `output_schema`: {problems}.{cut}")


def _succeed(state: RunState, manifest: Manifest, answer: Answer, output: Any) -> Fact:
    typed = manifest.output_validator is not None
    content = Content(json=json.dumps(output, ensure_ascii=False)) if typed else Content(text=output)
    reason = _STOP_REASONS.get(answer.finish_reason) or (state.limited.code if state.limited else "completed")
    return Fact(facts.SUCCEEDED, content.SerializeToString(), reason, started_at=state.admitted_at)
