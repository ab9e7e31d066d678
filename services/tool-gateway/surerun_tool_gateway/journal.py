"""What the gateway needs of the journal of writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from surerun import jsonform
from surerun_internal.v1.decisions_pb2 import Conclusion, Intent
from surerun_internal.v1.gateways_pb2 import CommitStatus, InvokeRequest, InvokeResponse
from surerun_kernel.events.head import Head
from surerun_tool_gateway.operations import Operation, Window
from surerun_tool_gateway.policy import Charge

_STATES = {number: name.removeprefix("COMMIT_STATUS_").lower() for name, number in CommitStatus.items()}


@dataclass(slots=True)
class Entry:
    """The journal's last word on one operation."""

    operation: Operation
    tool: str
    head: Head
    attempt: int
    state: str
    """`dispatched`, until the attempt has a commit status."""
    intent: Intent
    """Empty once it has been erased."""
    outcome: InvokeResponse | None = None
    """None again once the run has recorded it, unless it was kept."""
    abandoned: bool = False
    """It was dispatched by a replica that has since been lost."""

    def followed_by(self, outcome: InvokeResponse) -> "Entry":
        """It still has this entry's head."""
        state = _STATES[outcome.commit_status]
        return Entry(self.operation, self.tool, self.head, self.attempt, state, self.intent, outcome)

    @property
    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = jsonform.loads(
            self.intent.arguments or self.intent.request.arguments.strip() or "{}"
        )
        return arguments


class Journal(Protocol):
    """Each change names the entry it follows, and gives None if that is no longer the last one."""

    async def find(self, operation: Operation) -> Entry | None: ...

    async def intend(self, tool: str, intent: Intent, charges: Sequence[Charge], after: Entry | None) -> Entry | None:
        """Whoever gets an entry, and nobody else, may dispatch. Raises `Fenced`, or a charge's refusal.

        The charges replace any that the operation had, and count until it is known not to have committed.
        """

    async def conclude(self, after: Entry, outcome: InvokeResponse, *, keep: bool = False) -> Entry | None:
        """With `keep`, the outcome stays after the run has recorded it."""

    async def resolve(self, after: Entry, conclusion: Conclusion) -> Entry | None:
        """Concludes, keeps the outcome, and wakes the run."""

    async def charge(self, request: InvokeRequest, charges: Sequence[Charge]) -> None:
        """For a read, which has no entry. Raises as `intend` does."""

    async def doubtful(self, window: Window) -> list[Operation]:
        """Those whose outcome is unknown, and those in flight that their run has recorded as unknown."""
