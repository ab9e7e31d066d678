"""The ledger without a database, for running the gateway's core in one process."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from surerun_internal.v1.gateways_pb2 import RaiseFenceRequest, RaiseFenceResponse
from surerun_kernel.clock import Clock
from surerun_kernel.errors import Unavailable
from surerun_kernel.gateway.refusals import superseded
from surerun_model_gateway.ledger import (
    Balance,
    Busy,
    CallKey,
    Charge,
    Earlier,
    OverBudget,
    Pending,
    Reservation,
    Unknown,
)


@dataclass(slots=True)
class _Entry:
    reservation: Reservation
    reserved_at: int
    state: str
    """The field of `Balance` that it counts in."""
    amount: Decimal
    cause: str = ""
    response: bytes | None = None


class MemoryLedger:
    """See `ledger.Ledger`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[CallKey, _Entry] = {}
        self._fences: dict[tuple[str, str], int] = defaultdict(int)
        self._totals: dict[tuple[str, str, str], Decimal] = defaultdict(Decimal)
        """By tenant, account and state."""

    async def raise_fence(self, request: RaiseFenceRequest) -> RaiseFenceResponse:
        run = request.tenant, request.run
        self._fences[run] = max(self._fences[run], request.epoch)
        return RaiseFenceResponse()

    async def reserve(self, reservation: Reservation, epoch: int, limits: dict[str, Decimal]) -> Earlier | None:
        call = reservation.call
        if self._fences.get((call.tenant, call.run), 0) > epoch:
            raise superseded(call.run, epoch)
        if entry := self._entries.get(call):
            if entry.state == "reserved":
                raise Unavailable("The call is in flight.")
            return Earlier(entry.response, entry.reservation if entry.state == "pending" else None)
        balances = {account: self._balance(call.tenant, account) for account in limits}
        left = {account: limits[account] - balance.spent - balance.pending for account, balance in balances.items()}
        if left and reservation.amount > left[tightest := min(left, key=left.__getitem__)]:
            raise OverBudget(tightest, left[tightest])
        if any(reservation.amount > left[account] - balance.reserved for account, balance in balances.items()):
            raise Busy
        entry = self._entries[call] = _Entry(reservation, self._clock(), "reserved", reservation.amount)
        self._add(entry, entry.amount)
        return None

    async def settle(self, reservation: Reservation, charge: Charge | Unknown, response: bytes | None = None) -> None:
        entry = self._entries.get(reservation.call)
        if entry and isinstance(charge, Charge) and entry.state != "spent":
            self._move(entry, "spent", charge.cost, response)
        elif entry and isinstance(charge, Unknown) and entry.state == "reserved":
            entry.cause = charge.cause
            self._move(entry, "pending", entry.amount, response)

    async def pending(self, tenant: str, after: CallKey | None, limit: int) -> list[Pending]:
        calls = sorted(call for call in self._entries if call.tenant == tenant and call > (after or ()))
        entries = map(self._entries.__getitem__, calls)
        return [Pending(e.reservation, e.cause, e.reserved_at) for e in entries if e.state == "pending"][:limit]

    async def reconcile(self, call: CallKey, cost: Decimal | None, by: str) -> Decimal | None:
        if (entry := self._entries.get(call)) is None or entry.state != "pending":
            return None
        self._move(entry, "spent", entry.amount if cost is None else cost, None)
        return entry.amount

    async def balances(self, tenant: str, accounts: Sequence[str]) -> list[Balance]:
        return [self._balance(tenant, account) for account in accounts]

    def _balance(self, tenant: str, account: str) -> Balance:
        return Balance(*(self._totals[tenant, account, state] for state in Balance._fields))

    def _move(self, entry: _Entry, state: str, amount: Decimal, response: bytes | None) -> None:
        self._add(entry, -entry.amount)
        entry.state, entry.amount, entry.response = state, amount, response
        self._add(entry, amount)

    def _add(self, entry: _Entry, amount: Decimal) -> None:
        reservation = entry.reservation
        for account in filter(None, (*reservation.accounts, reservation.run_account)):
            self._totals[reservation.call.tenant, account, entry.state] += amount
