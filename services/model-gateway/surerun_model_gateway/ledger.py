r"""The ledger's contract: which accounts a call counts in, which limits apply, and how its charge may move.

    reserved --> settled
        \-> pending --> settled      the real cost arrived late
                \-----> reconciled   by a person, or in full after `PENDING_DAYS`

Accounts are kept whether or not a budget watches them, so a budget that is added in the middle of a month counts the
month's spending so far.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple, Protocol

from surerun_kernel.accounts import PERIODS, account_name
from surerun_kernel.definitions.models import Budget
from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.abstract import Tokens

PENDING_DAYS = 45
"""Long enough for the provider's monthly invoice to arrive."""


class CallKey(NamedTuple):
    tenant: str
    run: str
    """Or the id of a public request."""
    step: int
    attempt: int

    @property
    def id(self) -> str:
        return f"{self.run}/{self.step}/{self.attempt}"


@dataclass(slots=True)
class Reservation:
    call: CallKey
    day: str
    app: str
    """Empty for a public request, which is never repeated and so is forgotten as soon as it is settled."""
    key_id: str
    model: str
    price_version: str
    amount: Decimal
    counts_for_run: bool = False
    """A run has an account of its own only when it has a cost limit."""

    @property
    def accounts(self) -> tuple[str, ...]:
        return shared_accounts(self.day, self.app, self.key_id)

    @property
    def run_account(self) -> str | None:
        return run_account(self.call.run) if self.counts_for_run else None


class Charge(NamedTuple):
    cost: Decimal
    tokens: Tokens = Tokens(0, 0)
    estimated: bool = False


class Unknown(NamedTuple):
    """Nobody can tell what the provider will bill."""

    cause: str
    """A bounded identifier, such as `provider_timeout`."""


class Pending(NamedTuple):
    reservation: Reservation
    cause: str
    reserved_at: int


class Balance(NamedTuple):
    spent: Decimal = Decimal(0)
    pending: Decimal = Decimal(0)
    reserved: Decimal = Decimal(0)


class OverBudget(Exception):
    """The amount would not fit even if every call in flight turned out to be free."""

    def __init__(self, account: str, left: Decimal) -> None:
        self.account = account
        self.left = left


class Busy(Unavailable):
    def __init__(self) -> None:
        super().__init__("Calls in flight hold what is left of the budget. Try again shortly.")


class Earlier(NamedTuple):
    """The call has been made before. Without a response, its outcome was lost."""

    response: bytes | None = None
    pending: Reservation | None = None


class Ledger(Protocol):
    async def reserve(self, reservation: Reservation, epoch: int, limits: dict[str, Decimal]) -> Earlier | None:
        """Returns None once the amount is durably held, and only then may the call be dispatched.

        Raises `OverBudget`, `Busy`, `Fenced`, or `Unavailable` when the same call is in flight. For a run it waits
        out an outage. For a public request it raises `Unavailable`, and the amount may be held nonetheless.
        """

    async def settle(self, reservation: Reservation, charge: Charge | Unknown, response: bytes | None = None) -> None:
        """Replaces the held amount with the charge, exactly once, or makes it pending. It waits out an outage."""

    async def pending(self, tenant: str, after: CallKey | None, limit: int) -> list[Pending]:
        """In the order of their keys."""

    async def reconcile(self, call: CallKey, cost: Decimal | None, by: str) -> Decimal | None:
        """Closes a pending charge at `cost`, or else in full. Returns what was booked, or None if it is not pending."""

    async def balances(self, tenant: str, accounts: Sequence[str]) -> list[Balance]: ...


def budgets_for(accounts: Sequence[str], day: str, budgets: Iterable[Budget]) -> dict[str, Budget]:
    """The tightest budget on each of the accounts."""
    watching: dict[str, Budget] = {}
    for budget in budgets:
        account = account_name(budget.period, day, budget.app, budget.key)
        if account in accounts and budget.limit_usd <= watching.get(account, budget).limit_usd:
            watching[account] = budget
    return watching


def run_account(run: str) -> str:
    return f"run:{run}"


@lru_cache(4096)
def shared_accounts(day: str, app: str, key_id: str) -> tuple[str, ...]:
    scopes: list[dict[str, str]] = [{}, {"key": key_id}, *([{"app": app}] if app else [])]
    return tuple(account_name(period, day, **scope) for scope in scopes for period in PERIODS)
