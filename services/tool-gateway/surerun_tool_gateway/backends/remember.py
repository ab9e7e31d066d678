"""The built-in tool `remember`. Control keeps the memories, and stores one for each operation key."""

from surerun_internal.v1.gateways_pb2 import (
    COMMIT_STATUS_COMMITTED,
    COMMIT_STATUS_NOT_COMMITTED,
    COMMIT_STATUS_UNKNOWN,
    InvokeResponse,
)
from surerun_internal.v1.memory_pb2 import RememberRequest, RememberResponse
from surerun_kernel.errors import Invalid, SurerunError, TooLarge
from surerun_kernel.rpc.link import Link
from surerun_tool_gateway.backends.abstract import Dispatch, failed


class RememberBackend:
    def __init__(self, control: Link) -> None:
        self._control = control

    async def call(self, dispatch: Dispatch) -> InvokeResponse:
        origin, arguments = dispatch.request.origin, dispatch.arguments
        request = RememberRequest(
            tenant=origin.tenant,
            run=origin.run,
            key_id=origin.key_id,
            operation_key=dispatch.operation_key,
            thread="" if arguments.get("all_threads") else dispatch.request.thread,
            content=arguments["content"],
        )
        try:
            await self._control.ask(request, RememberResponse)
        except (Invalid, TooLarge) as error:
            return failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", str(error))
        except SurerunError as error:
            return failed(COMMIT_STATUS_UNKNOWN, "tool_error", str(error), retryable=True)
        return InvokeResponse(result="Remembered.", commit_status=COMMIT_STATUS_COMMITTED)

    async def look_up(self, dispatch: Dispatch) -> InvokeResponse | None:
        return None
