"""What the gateway needs of whatever carries out a tool."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_NOT_STARTED,
    COMMIT_STATUS_UNKNOWN,
    CommitStatus,
    Failure,
    InvokeRequest,
    InvokeResponse,
)
from surerun_kernel.definitions.manifest import Binding
from surerun_kernel.definitions.tools import Tool, ToolSpec
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.refusals import Refusal


@dataclass(slots=True)
class Dispatch:
    """Exactly the request that was validated and authorized."""

    request: InvokeRequest
    """For whom, and in which run. Its `tool` and `arguments` are as the model wrote them: use the fields below."""
    spec: ToolSpec
    binding: Binding[Tool] | None
    """None for a tool that Surerun itself carries out."""
    arguments: dict[str, Any]
    operation_key: str
    headers: dict[str, str] = field(default_factory=dict)
    """Bound to the caller's identity."""


class Backend(Protocol):
    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        """Sends the request at most once, and never raises.

        The commit status is what the exchange proves, supposing the call is a write. A failure is `retryable` when
        its cause may pass; whether a retry is safe is not the backend's to say.
        """

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        """The committed outcome of a write, if the backend can prove it. None proves nothing. Never raises."""


def failed(
    commit_status: CommitStatus.ValueType, code: str, message: str, *, retryable: bool = False, retry_after: float = 0
) -> InvokeResponse:
    failure = Failure(code=code, message=message, retryable=retryable, retry_after_seconds=retry_after)
    return InvokeResponse(failure=failure, commit_status=commit_status)


def answered(tool: str, status: int, said: str, wait: float) -> InvokeResponse:
    """What an HTTP status other than success proves."""
    message = f"{tool} answered HTTP {status}. {said}".rstrip()
    if status in (408, 425, 429):
        return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_busy", message, retryable=True, retry_after=wait)
    if 400 <= status < 500:
        return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", message)
    if 300 <= status < 400:
        # 302 and 303 are also how a backend says "done, now look over there".
        commit_status = COMMIT_STATUS_NOT_COMMITTED if status in (301, 307, 308) else COMMIT_STATUS_UNKNOWN
        message = f"{tool} answered with a redirect (HTTP {status}), which is not followed. Set its final URL."
        return failed(commit_status, "tool_redirected", message)
    return failed(COMMIT_STATUS_UNKNOWN, "tool_error", message, retryable=True, retry_after=wait)


def unprepared(tool: str, error: Refusal | Unavailable | ValueError) -> InvokeResponse:
    """Nothing was sent, because a credential could not be had or the arguments make no request."""
    if isinstance(error, Refusal):
        code, cause = error.failure.code, error.failure.message
    elif isinstance(error, Unavailable):
        code, cause = "credential_unavailable", "its credential cannot be read just now."
    else:
        code, cause = "invalid_arguments", f"{error}."
    message = f"Tool `{tool}` was not called: {cause}"
    return failed(COMMIT_STATUS_NOT_STARTED, code, message, retryable=isinstance(error, Unavailable))
