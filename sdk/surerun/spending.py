"""The client's methods for usage and budgets. Naming a `tenant` is for the operator, whose key a local home holds."""

from collections.abc import AsyncGenerator, Iterable
from datetime import date
from decimal import Decimal

from surerun.records import Record
from surerun.transport import Transport
from surerun.v1 import usage_pb2 as pb

Dollars = Decimal | int | str


class UsageMethods:
    _transport: Transport

    async def usage(self, *, tenant: str = "") -> Record:
        """What the tenant has spent, and its `budgets`."""
        return Record(await self._transport.call(pb.GetUsageRequest(tenant=tenant), pb.GetUsageResponse))

    async def usage_report(
        self, *by: str, since: date | str = "", until: date | str = "", tenant: str = ""
    ) -> list[Record]:
        """Sums by any of `day`, `app`, `key`, `model` and `price_version`, over UTC days that include both ends.

        By `tenant`, it is the operator's report of all tenants.
        """
        request = pb.GetUsageReportRequest(tenant=tenant, by=",".join(by), since=str(since), until=str(until))
        return list(map(Record, (await self._transport.call(request, pb.GetUsageReportResponse)).lines))

    async def pending_charges(self, *, tenant: str = "") -> AsyncGenerator[Record]:
        """The attempts that a provider may or may not have billed."""
        request = pb.ListPendingChargesRequest(tenant=tenant)
        async for page in self._transport.pages(request, pb.ListPendingChargesResponse):
            for charge in page.charges:
                yield Record(charge)

    async def reconcile(
        self, ids: Iterable[str], *, cost_usd: Dollars | None = None, in_full: bool = False, tenant: str = ""
    ) -> list[Record]:
        """Books `cost_usd` for each of up to 1,000 pending charges, or its worst case. Returns those that it closed."""
        cost = "" if cost_usd is None else str(cost_usd)
        request = pb.ReconcileChargesRequest(tenant=tenant, ids=ids, cost_usd=cost, in_full=in_full)
        return list(map(Record, (await self._transport.call_once(request, pb.ReconcileChargesResponse)).reconciled))

    async def set_operator_budget(self, tenant: str, limit_usd: Dollars | None, period: str = "month") -> None:
        """A budget that the tenant cannot change. `None` removes it."""
        limit = "" if limit_usd is None else str(limit_usd)
        request = pb.SetOperatorBudgetRequest(tenant=tenant, period=period, limit_usd=limit, remove=limit_usd is None)
        await self._transport.call(request, pb.SetOperatorBudgetResponse)
