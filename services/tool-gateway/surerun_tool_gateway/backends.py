"""What the gateway needs of whatever carries out a tool."""

from dataclasses import dataclass
from typing import Any, Protocol

from surerun_internal.v1.gateways_pb2 import CommitStatus, Failure, InvokeResponse
from surerun_kernel.definitions.tools import Tool, ToolSpec


@dataclass(slots=True)
class Dispatch:
    """Exactly the request that was validated and authorized."""

    spec: ToolSpec
    binding: Tool
    arguments: dict[str, Any]
    operation_key: str


class Backend(Protocol):
    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        """Sends the request at most once, and never raises.

        The commit status is what the exchange proves, supposing the call is a write. A failure is `retryable` when
        its cause may pass; whether a retry is safe is not the backend's to say.
        """


def failed(
    commit_status: CommitStatus.ValueType, code: str, message: str, *, retryable: bool = False, retry_after: float = 0
) -> InvokeResponse:
    failure = Failure(code=code, message=message, retryable=retryable, retry_after_seconds=retry_after)
    return InvokeResponse(failure=failure, commit_status=commit_status)
