"""Verifying a tenant's logs against signed heads, and signing new ones.

One pass over a log gives both what the earlier heads should say and what the new one will, so nothing can change
between the check and the signature. Heads are themselves events in control's log.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

import orjson

from surerun import jsonform
from surerun.v1 import audit_pb2 as pb
from surerun_control.notary import Notary
from surerun_internal.v1.logs_pb2 import CutLogRequest, CutLogResponse, Scan, ScanLogRequest, ScanLogResponse, Tally
from surerun_kernel import clock
from surerun_kernel.database import Database, fetch
from surerun_kernel.errors import Conflict, Unavailable
from surerun_kernel.events.chain import Entity, Head
from surerun_kernel.events.log import EventLog
from surerun_kernel.identity import Caller
from surerun_kernel.patience import persist
from surerun_kernel.rpc.link import Link
from surerun_kernel.topics import AUDIT

logger = logging.getLogger(__name__)

_PAGE_SECONDS = 30
_CLAIM = """
    UPDATE tenants SET head_due_at = now() + least(make_interval(secs => %(period)s), interval '1 hour')
    WHERE tenant = (
        SELECT tenant FROM tenants WHERE coalesce(head_due_at, created_at + make_interval(secs => %(period)s)) <= now()
        LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
    ) RETURNING tenant
"""


class Log(Protocol):
    async def cut_log(self, request: CutLogRequest, /) -> CutLogResponse: ...

    async def scan_log(self, request: ScanLogRequest, /) -> ScanLogResponse: ...


class RemoteLog:
    """Rides out a restart of the service, which would otherwise waste a long scan."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def cut_log(self, request: CutLogRequest) -> CutLogResponse:
        return await persist(lambda: self._link.call(request, CutLogResponse))

    async def scan_log(self, request: ScanLogRequest) -> ScanLogResponse:
        return await persist(lambda: self._link.call(request, ScanLogResponse))


@dataclass(slots=True)
class _Examination:
    report: pb.VerifyAuditResponse
    stored: Head
    """Where the chain of stored heads ended."""
    logs: list[pb.LogHead] = field(default_factory=list)
    """As they are now."""


class Heads:
    def __init__(
        self, database: Database, log: EventLog, notary: Notary, logs: Mapping[str, Log], period_seconds: float
    ) -> None:
        self._database = database
        self._log = log
        self._notary = notary
        self._logs = logs
        self._period = period_seconds
        self._scanning: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def verify_audit(self, request: pb.VerifyAuditRequest, caller: Caller) -> pb.VerifyAuditResponse:
        caller.require("audit")
        async with self._scanning.setdefault(caller.tenant, asyncio.Lock()):
            return (await self._examine(caller.tenant, request.head if request.HasField("head") else None)).report

    async def sign_head(self, request: pb.SignHeadRequest, caller: Caller) -> pb.SignHeadResponse:
        caller.require("audit")
        kept = request.after if request.HasField("after") else None
        return pb.SignHeadResponse(head=await self._sign(caller.tenant, caller.key_id, kept))

    async def sign_due(self) -> None:
        """A head that could not be signed is tried again within an hour."""
        while due := await self._database.first(_CLAIM, {"period": self._period}):
            try:
                await self._sign(due.tenant, "", None)
            except Conflict as error:
                logger.error("the logs of the tenant %s fail verification: %s", due.tenant, error)
            except Unavailable:
                raise
            except Exception:  # one tenant's damaged log must not end control
                logger.exception("no head could be signed for the tenant %s", due.tenant)

    async def _sign(self, tenant: str, key_id: str, kept: pb.SignedHead | None) -> pb.SignedHead:
        async with self._scanning.setdefault(tenant, asyncio.Lock()):
            while True:
                found = await self._examine(tenant, kept)
                if problems := found.report.problems:
                    raise Conflict(f"No head was signed. {problems[0]} `surerun audit verify` shows every problem.")
                head = pb.SignedHead(tenant=tenant, number=found.stored.revision + 1, logs=found.logs)
                head.signed_at.FromSeconds(clock.now() // clock.SECOND)
                self._notary.sign(head)
                if await self._store(head, found.stored, key_id):
                    return head

    async def _store(self, head: pb.SignedHead, after: Head, key_id: str) -> bool:
        """False if another replica has stored one meanwhile, which may cover more than this one."""
        entity, body = _entity(head.tenant), orjson.dumps(jsonform.to_json(head))
        async with self._database.transaction() as connection:
            await fetch(
                connection,
                "UPDATE tenants SET head_due_at = now() + make_interval(secs => %s) WHERE tenant = %s",
                (self._period, head.tenant),
            )
            if await self._log.head(connection, entity) != after:
                return False
            event = self._log.sealer.seal(entity, after, "head.signed", clock.now(), {"key_id": key_id}, body)
            await self._log.append(connection, [event])
        return True

    async def _examine(self, tenant: str, kept: pb.SignedHead | None) -> _Examination:
        report = pb.VerifyAuditResponse(public_key=self._notary.public_key)
        end, latest = await self._latest(tenant)
        heads = []
        for name, head in (("The latest stored head", latest), ("The given head", kept)):
            if head is not None and (objection := self._notary.objection(head, tenant)):
                report.problems.append(f"{name} {objection}.")
            elif head is not None and head not in heads:
                heads.append(head)
        if latest in heads and latest and latest.number != end.revision:
            report.problems.append(f"Head {latest.number} is stored in the place of head {end.revision}.")
        if kept in heads and kept and kept.number > end.revision:
            report.problems.append(f"Head {kept.number} has been removed from the stored heads.")
        heads.sort(key=lambda head: head.number)
        found = _Examination(report, end)
        for service in self._logs:
            found.logs.append(await self._compare(tenant, service, heads, report))
        if heads:
            report.head.CopyFrom(heads[-1])
        report.intact = not report.problems
        return found

    async def _compare(
        self, tenant: str, service: str, heads: Sequence[pb.SignedHead], report: pb.VerifyAuditResponse
    ) -> pb.LogHead:
        """Adds one log's findings to the report, and gives its head as of now."""
        nothing = pb.LogHead(service=service)
        signed = [next((log for log in head.logs if log.service == service), nothing) for head in heads]
        scan = await self._scan(tenant, service, [log.cut for log in signed])
        *earlier, now = (tally.found for tally in scan.tallies)
        report.problems.extend(f"The {service} log, {problem}." for problem in scan.problems)
        for head, was, log in zip(heads, signed, earlier, strict=True):
            if log != was:
                report.problems.append(f"The {service} log differs from head {head.number}: {_difference(was, log)}.")
        report.events += scan.events
        report.erased += scan.erased
        report.unsigned += scan.events - (earlier[-1].events if earlier else 0)
        return now

    async def _scan(self, tenant: str, service: str, cuts: list[int]) -> Scan:
        """With a tally for each cut, and a last one for the present, which never covers less than they do."""
        log = self._logs[service]
        try:
            present = max([(await asyncio.wait_for(log.cut_log(CutLogRequest()), _PAGE_SECONDS)).position, *cuts])
            tallies = [Tally(up_to=cut, found=pb.LogHead(service=service)) for cut in (*cuts, present)]
            scan = Scan(tenant=tenant, tallies=tallies)
            while not scan.done:
                scan = (await asyncio.wait_for(log.scan_log(ScanLogRequest(scan=scan)), _PAGE_SECONDS)).scan
        except TimeoutError:
            raise Unavailable(f"The {service} service cannot read its log now. Check `surerun status`.") from None
        return scan

    async def _latest(self, tenant: str) -> tuple[Head, pb.SignedHead | None]:
        """One that cannot be read comes back empty, and so without a valid signature."""
        entity = _entity(tenant)
        async with self._database.transaction() as connection:
            end = await self._log.head(connection, entity)
        if not end.revision:
            return end, None
        try:
            (event,) = await self._log.read(entity, after=end.revision - 1, limit=1)
            return end, jsonform.from_json(orjson.loads(event.body or b""), pb.SignedHead)
        except ValueError:
            return end, pb.SignedHead()


def _entity(tenant: str) -> Entity:
    return Entity(AUDIT, tenant, "head/logs")


def _difference(signed: pb.LogHead, found: pb.LogHead) -> str:
    if (signed.events, signed.entities) == (found.events, found.entities):
        return "events have been rewritten"
    return (
        f"it had {signed.events:,} events of {signed.entities:,} entities then,"
        f" and now has {found.events:,} of {found.entities:,} up to that point"
    )
