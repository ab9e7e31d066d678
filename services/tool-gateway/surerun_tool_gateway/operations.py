"""What names one tool call, and how lists of calls are paged."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from surerun_internal.v1.gateways_pb2 import InvokeRequest
from surerun_kernel.errors import Invalid

_KEY = re.compile(r"([\w-]{1,64})-([1-9]\d{0,8})", re.ASCII)
_LARGEST_PAGE = 1000


class Operation(NamedTuple):
    tenant: str
    run: str
    step: int

    @classmethod
    def of(cls, request: InvokeRequest) -> "Operation":
        return cls(request.origin.tenant, request.origin.run, request.step)

    @classmethod
    def parse(cls, tenant: str, key: str) -> "Operation | None":
        return cls(tenant, found[1], int(found[2])) if (found := _KEY.fullmatch(key)) else None

    @property
    def key(self) -> str:
        return f"{self.run}-{self.step}"


class Window(NamedTuple):
    """Up to `limit` of a tenant's operations that come after `after`, by run and then step."""

    after: Operation
    limit: int
    run: str = ""
    """Only this run's, if it is given."""


class Query(Protocol):
    run: str
    limit: int
    page_token: str


async def page(
    tenant: str, query: Query, select: Callable[[Window], Awaitable[Sequence[Operation]]]
) -> tuple[Sequence[Operation], str]:
    """The operations of one page, and the next page's token."""
    if query.limit > _LARGEST_PAGE:
        raise Invalid(f"`limit` is at most {_LARGEST_PAGE}. Follow `next_page_token` for more.")
    after = Operation.parse(tenant, query.page_token) if query.page_token else Operation(tenant, "", 0)
    if after is None:
        raise Invalid("`page_token` is not one that a list gave. Leave it out to begin again.")
    limit = query.limit or 100
    found = await select(Window(after, limit + 1, query.run))
    return found[:limit], found[limit - 1].key if len(found) > limit else ""
