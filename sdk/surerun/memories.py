"""The client's methods for memories."""

import os
from collections.abc import AsyncGenerator
from datetime import timedelta
from typing import Any

from surerun import jsonform
from surerun.errors import Invalid
from surerun.records import Record
from surerun.transport import Transport
from surerun.v1 import memories_pb2 as pb


class MemoryMethods:
    _transport: Transport

    async def add_memory(
        self,
        content: str,
        *,
        trust_level: str | None = None,
        subject: str | None = None,
        tenant_wide: bool = False,
        app: str | None = None,
        thread: str | None = None,
        ttl: str | float | timedelta | None = None,
        idempotency_key: str | None = None,
    ) -> Record:
        """Returns its `id`. By default it is a `user_statement` of the key's subject, for every app and thread."""
        request = _request(
            pb.AddMemoryRequest,
            content=content,
            trust_level=trust_level,
            subject=subject,
            tenant_wide=tenant_wide,
            app=app,
            thread=thread,
            ttl=ttl.total_seconds() if isinstance(ttl, timedelta) else ttl,
            idempotency_key=idempotency_key or os.urandom(16).hex(),
        )
        return Record(await self._transport.call(request, pb.AddMemoryResponse))

    async def revise_memory(
        self, id: str, content: str, *, trust_level: str | None = None, expected_revision: int | None = None
    ) -> Record:
        """Returns the new `revision`. Raises `Conflict` if the entry is not at `expected_revision`. Tried once."""
        request = _request(
            pb.ReviseMemoryRequest, id=id, content=content, trust_level=trust_level, expected_revision=expected_revision
        )
        return Record(await self._transport.call_once(request, pb.ReviseMemoryResponse))

    async def memories(
        self, *, subject: str | None = None, app: str | None = None, thread: str | None = None
    ) -> AsyncGenerator[Record]:
        """Newest first."""
        request = _request(pb.ListMemoriesRequest, subject=subject, app=app, thread=thread)
        async for page in self._transport.pages(request, pb.ListMemoriesResponse):
            for memory in page.memories:
                yield Record(memory)

    async def forget_memory(self, id: str) -> None:
        """Erases the content of every revision."""
        await self._transport.call(_request(pb.ForgetMemoryRequest, id=id), pb.ForgetMemoryResponse)


def _request(request_type: type[jsonform.AnyMessage], **fields: Any) -> jsonform.AnyMessage:
    try:
        return jsonform.from_json(fields, request_type)
    except ValueError as error:
        raise Invalid(f"{error}") from None
