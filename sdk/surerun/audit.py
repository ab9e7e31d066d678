"""The client's methods for the audit trail."""

from collections.abc import AsyncGenerator
from typing import Any

from surerun import jsonform
from surerun.errors import Invalid
from surerun.records import Record
from surerun.transport import Transport
from surerun.v1 import audit_pb2 as pb

KeptHead = Record | dict[str, Any]
"""What `sign_head` returned, or its `to_json()`."""

_SCAN_SECONDS = 86400


class AuditMethods:
    _transport: Transport

    async def audit_entries(self, *, kind: str | None = None, name: str | None = None) -> AsyncGenerator[Record]:
        """Who changed what and when, newest first."""
        request = pb.ListAuditEntriesRequest(kind=kind or "", name=name or "")
        async for page in self._transport.pages(request, pb.ListAuditEntriesResponse):
            for entry in page.entries:
                yield Record(entry)

    async def verify_audit(self, head: KeptHead | None = None) -> Record:
        """Whether the logs are `intact`, and their `problems`, against the latest stored head and this one."""
        request = pb.VerifyAuditRequest(head=_head(head))
        return Record(await self._transport.call(request, pb.VerifyAuditResponse, _SCAN_SECONDS))

    async def sign_head(self, after: KeptHead | None = None) -> Record:
        """A new head, to keep outside Surerun. Raises `Conflict` if `verify_audit(after)` would find a problem."""
        request = pb.SignHeadRequest(after=_head(after))
        return Record((await self._transport.call(request, pb.SignHeadResponse, _SCAN_SECONDS)).head)


def _head(kept: KeptHead | None) -> pb.SignedHead | None:
    if kept is None:
        return None
    try:
        return jsonform.from_json(kept.to_json() if isinstance(kept, Record) else kept, pb.SignedHead)
    except ValueError as error:
        raise Invalid(f"This is not a signed head: {error}") from None
