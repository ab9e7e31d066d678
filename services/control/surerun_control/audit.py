"""The public API of the audit trail: who changed what and when, and whether the logs are intact."""

from contextlib import suppress
from typing import Any

from surerun import jsonform
from surerun.v1.audit_pb2 import AuditEntry, ListAuditEntriesRequest, ListAuditEntriesResponse
from surerun_control import submissions
from surerun_control.heads import Heads
from surerun_kernel.database import Database
from surerun_kernel.errors import Invalid
from surerun_kernel.events.avro import Unreadable, codec
from surerun_kernel.identity import Caller
from surerun_kernel.topics import AUDIT

_LIST = """
    SELECT position, entity, revision, envelope,
        CASE WHEN octet_length(body) <= 16384 AND NOT starts_with(entity, 'memory/') THEN body END AS body
    FROM events WHERE tenant = %(tenant)s AND topic = 'audit' AND {conditions} ORDER BY position DESC LIMIT %(limit)s
"""
_FILTERS = {
    "kind": "starts_with(entity, %(kind)s || '/')",
    "name": "entity = %(kind)s || '/' || %(name)s",
    "before": "position < %(before)s",
}


class AuditApi:
    def __init__(self, database: Database, heads: Heads) -> None:
        self.verify_audit = heads.verify_audit
        self.sign_head = heads.sign_head
        self._database = database

    async def list_audit_entries(self, request: ListAuditEntriesRequest, caller: Caller) -> ListAuditEntriesResponse:
        caller.require("audit")
        if request.name and not request.kind:
            raise Invalid("Give `kind` as well as `name`.")
        limit, before = submissions.page(request.limit, request.page_token)
        filters = {"kind": request.kind.lower(), "name": request.name, "before": before}
        conditions = " AND ".join(_FILTERS[name] for name, value in filters.items() if value) or "true"
        params = {**filters, "tenant": caller.tenant, "limit": limit + 1}
        rows = await self._database.fetch(_LIST.format(conditions=conditions), params)
        entries = [_entry(row) for row in rows[:limit]]
        query = "SELECT id, subject FROM keys WHERE tenant = %s AND id = ANY (%s)"
        subjects = dict(await self._database.fetch(query, (caller.tenant, [entry.key_id for entry in entries])))
        for entry in entries:
            entry.subject = subjects.get(entry.key_id, entry.key_id)
        next_page = str(rows[limit - 1].position) if len(rows) > limit else ""
        return ListAuditEntriesResponse(entries=entries, next_page_token=next_page)


def _entry(row: Any) -> AuditEntry:
    """A damaged event must not hide the others."""
    kind, _, name = row.entity.partition("/")
    entry = AuditEntry(kind=kind, name=name, revision=row.revision, action="unreadable")
    try:
        envelope = codec(AUDIT.name).decode(row.envelope)
    except Unreadable:
        return entry
    entry.action, entry.key_id = envelope["operation"].partition(".")[2], envelope["payload"]["key_id"]
    entry.occurred_at.FromMicroseconds(envelope["occurred_at"])
    if row.body:
        entry.detail.text = row.body.decode(errors="replace")
        with suppress(ValueError):
            entry.detail.CopyFrom(jsonform.to_content(jsonform.parse(entry.detail.text)))
    return entry
