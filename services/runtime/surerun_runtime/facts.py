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
MODEL_COMPLETED = "model.completed"  # the assistant's chat message
MODEL_FAILED = "model.failed"  # JSON: `error`, and the `text` that had arrived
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


class Mail(NamedTuple):
    """Something from outside that the run's owner turns into a fact."""

    kind: str
    body: bytes
