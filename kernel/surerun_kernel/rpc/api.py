"""Binds the methods of a proto service to the object that implements them."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from pydantic.alias_generators import to_snake

from surerun_kernel.errors import SurerunError
from surerun_kernel.identity import Caller

logger = logging.getLogger(__name__)

LARGEST_MESSAGE = 128 * 1024 * 1024
WIDE_WINDOW = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 8 * 1024 * 1024))
"""A fixed flow-control window. Probing for one costs a ping, and its answer, beside most frames."""

Authenticate = Callable[[str], Awaitable[Caller]]
"""Takes a key, and raises `Unauthenticated` unless it is a valid one."""


@dataclass(frozen=True, slots=True)
class Method:
    """A public handler takes `(request, caller)`, and is an async generator if the method streams.

    An internal handler takes `(request)`, or `(request, emit)` if it sends partial answers before the one it returns.
    """

    descriptor: MethodDescriptor
    request_type: type[Message]
    handler: Callable[..., Any]
    streams: bool


def methods(contract: Any, service: str, implementation: object) -> list[Method]:
    """The methods of `service` in the generated module `contract`. `GetRun` is `implementation.get_run`."""
    return [
        Method(
            method,
            GetMessageClass(method.input_type),
            getattr(implementation, to_snake(method.name)),
            method.server_streaming,
        )
        for method in contract.DESCRIPTOR.services_by_name[service].methods
    ]


def for_caller(error: Exception, method: Method) -> SurerunError:
    """What the caller is told of an error. A defect is logged, and its details stay here."""
    if isinstance(error, SurerunError):
        return error
    logger.error("%s failed", method.descriptor.full_name, exc_info=error)
    return SurerunError("The service met an unexpected error. Its log has the details.")
