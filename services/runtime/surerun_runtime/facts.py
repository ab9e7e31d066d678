"""What can happen in a run. A run is nothing but the sequence of its facts."""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

# Each operation, and what its body holds.
QUEUED = "run.queued"  # an Admission
CLAIMED = "run.claimed"
WAITING = "run.waiting"  # why, as text; the name is the status
STOPPING = "run.stopping"  # why, as text
SUCCEEDED = "run.succeeded"  # the output, as Content
FAILED = "run.failed"  # why, as text
CANCELLED = "run.cancelled"
LIMITED = "run.limited"  # which limit or loop rule makes the next turn the last, as text
THREAD_JOINED = "thread.joined"
MEMORY_RECALLED = "memory.recalled"  # the memories as the model is shown them
OUTPUT_REJECTED = "output.rejected"  # why the answer does not fit the schema, as text
RESULT_HELD = "result.held"  # JSON: the `output` that awaits approval
APPROVAL_REQUESTED = "approval.requested"  # the approval's id
APPROVAL_DECIDED = "approval.decided"
TOOL_RESOLVED = "tool.resolved"
COMPENSATION_STARTED = "compensation.started"  # the step that is undone, as text
MODEL_COMPLETED = "model.completed"  # the assistant's chat message
MODEL_FAILED = "model.failed"  # JSON: `error`, the `text` that had arrived, and a `window` in bytes if one was learnt
TOOL_COMPLETED = "tool.completed"  # the result or, with a code, the error, as text
TOOL_FAILED = "tool.failed"  # why this attempt failed, as text; another follows
TOOL_UNKNOWN = "tool.unknown"  # why the write's outcome is unknown, as text

NO_COST = Decimal(0)


@dataclass(slots=True)
class Fact:
    operation: str
    body: bytes = b""
    code: str = ""
    step: int = 0
    attempt: int = 0
    name: str = ""
    commit_status: str = ""
    started_at: int = 0
    retry_at: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal = NO_COST
    pending: Decimal = NO_COST


class Mail(NamedTuple):
    """Something from outside that the run's owner turns into a fact."""

    kind: str
    step: int = 0


def stop(code: str, message: str) -> Fact:
    return Fact(STOPPING, message.encode(), code)
