"""What an MCP server's answer, or the lack of one, proves."""

from mcp import MCPError
from mcp import types as mcp
from mcp.shared.exceptions import ConnectionClosedError

from surerun import jsonform
from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_UNKNOWN,
    CommitStatus,
    InvokeResponse,
)
from surerun_kernel.definitions.endpoints import McpEndpoint
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.egress import NOT_CONNECTED
from surerun_kernel.gateway.scrubbing import Scrubber
from surerun_tool_gateway.backends.abstract import failed
from surerun_tool_gateway.backends.http import by_status, not_connected
from surerun_tool_gateway.backends.mcp.wire import LARGEST_MESSAGE, Post


def of_result(tool: str, result: object, endpoint: McpEndpoint, scrubber: Scrubber, limit: int) -> InvokeResponse:
    if not isinstance(result, mcp.CallToolResult):
        message = f"{tool} asked for more input, which Surerun cannot give it."
        return failed(_after_an_error(endpoint), "tool_error", message)
    parts = [_described(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(jsonform.dumps(result.structured_content))
    if result.is_error:
        message = f"{tool} reported an error. {scrubber.quote(' '.join(parts))}".rstrip()
        return failed(_after_an_error(endpoint), "tool_error", message)
    return InvokeResponse(result=scrubber.result("\n".join(parts), limit), commit_status=COMMIT_STATUS_COMMITTED)


def of_error(tool: str, error: Exception, post: Post, endpoint: McpEndpoint, scrubber: Scrubber) -> InvokeResponse:
    """After the call was handed to the SDK, which also makes up protocol errors for answers that it cannot read."""
    if isinstance(error, TimeoutError):
        message = f"{tool} did not answer within {endpoint.timeout:g} s (`mcp.timeout`)."
        return failed(COMMIT_STATUS_UNKNOWN, "tool_timeout", message, retryable=True)
    if isinstance(post.error, NOT_CONNECTED):
        return not_connected(tool, post.error, scrubber)
    if isinstance(error, ConnectionClosedError) or not isinstance(error, MCPError):
        message = f"{tool} broke off, or gave an answer that is not MCP or is over {LARGEST_MESSAGE >> 20} MiB."
        return failed(COMMIT_STATUS_UNKNOWN, "tool_disconnected", message, retryable=True)
    said = scrubber.quote(error.message)
    message = f"{tool} answered with MCP error {error.code}. {said}"
    if error.code == mcp.INVALID_PARAMS:  # servers also say this of a result that does not fit their own schema
        return failed(_after_an_error(endpoint), "tool_rejected", message)
    if post.status in (400, 404):  # as when it has restarted, and forgotten the session
        return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", message, retryable=True)
    if post.status >= 300:
        return by_status(tool, post.status, post.headers, said)
    if error.code == mcp.METHOD_NOT_FOUND:
        return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", message)
    return failed(COMMIT_STATUS_UNKNOWN, "tool_error", message, retryable=True)


def of_no_session(who: str, error: BaseException, post: Post, scrubber: Scrubber) -> InvokeResponse:
    """Before the call was sent."""
    if isinstance(post.error, NOT_CONNECTED):
        return not_connected(who, post.error, scrubber)
    if post.status >= 300 and not isinstance(error, TimeoutError):
        response = by_status(who, post.status, post.headers, "Check its `mcp.url` and `mcp.auth`.")
        response.commit_status = COMMIT_STATUS_NOT_COMMITTED
        return response
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        cause = "it did not answer in time"
    elif isinstance(error, OSError) and error.strerror:
        cause = f"its command did not start: {error.strerror}"
    elif isinstance(error, MCPError | OverflowError | Unavailable):
        cause = scrubber.quote(str(error))[:300]
    else:
        cause = "its answer is not MCP"
    return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_unreachable", f"{who} cannot be used ({cause}).", retryable=True)


def _after_an_error(endpoint: McpEndpoint) -> CommitStatus.ValueType:
    return COMMIT_STATUS_NOT_COMMITTED if endpoint.errors == "not_committed" else COMMIT_STATUS_UNKNOWN


def _described(block: mcp.ContentBlock) -> str:
    match block:
        case mcp.TextContent(text=text) | mcp.EmbeddedResource(resource=mcp.TextResourceContents(text=text)):
            return text
        case mcp.ResourceLink():
            return f"[A link to {block.name}: {block.uri}]"
        case mcp.EmbeddedResource(resource=mcp.BlobResourceContents() as blob):
            return f"[The file {blob.uri} ({blob.mime_type or 'no type'}, {_size(blob.blob)} bytes) is not shown.]"
        case mcp.ImageContent() | mcp.AudioContent():
            return f"[An {block.type} ({block.mime_type}, {_size(block.data)} bytes) is not shown.]"
    return f"[Content of the type {block.type} is not shown.]"


def _size(base64: str) -> int:
    return len(base64.rstrip("=")) * 3 // 4
