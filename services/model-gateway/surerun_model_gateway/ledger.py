"""The ledger's rules: what a call may cost, which accounts it counts in, and which limits apply.

Accounts are kept whether or not a budget watches them, so a budget that is added in the middle of a month counts the
month's spending so far.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple, Protocol

from surerun_kernel.accounts import PERIODS, account_name
from surerun_kernel.definitions.models import Budget, Price
from surerun_model_gateway.providers.abstract import Tokens

FREE = Decimal(0)
_TEMPLATE_TOKENS = 256


class CallKey(NamedTuple):
    tenant: str
    run: str
    step: int
    attempt: int


@dataclass(slots=True)
class Reservation:
    call: CallKey
    day: str
    app: str
    key_id: str
    model: str
    amount: Decimal
    counts_for_run: bool
    """A run has an account of its own only when it has a cost limit."""

    @property
    def accounts(self) -> tuple[str, ...]:
        return _shared_accounts(self.day, self.app, self.key_id)

    @property
    def run_account(self) -> str | None:
        return f"run:{self.call.run}" if self.counts_for_run else None


class Charge(NamedTuple):
    cost: Decimal
    tokens: Tokens = Tokens(0, 0)
    estimated: bool = False


class OverBudget(Exception):
    def __init__(self, account: str) -> None:
        self.account = account


class Earlier(NamedTuple):
    """The call has been made before. Without a response, its outcome was lost and its charge is pending."""

    response: bytes | None


class Ledger(Protocol):
    async def reserve(self, reservation: Reservation, epoch: int, limits: dict[str, Decimal]) -> Earlier | None:
        """Returns None once the amount is durably held, and only then may the call be dispatched.

        Raises `OverBudget`, `Fenced`, or `Unavailable` when calls in flight hold the key or the remaining budget.
        """

    async def settle(self, reservation: Reservation, charge: Charge | None, response: bytes | None) -> None:
        """Replaces the held amount with the charge, exactly once. Without one, the amount stays as pending."""


def cost(price: Price | None, tokens: Tokens) -> Decimal:
    if price is None:
        return FREE
    return (price.input_per_million * tokens.input + price.output_per_million * tokens.output).scaleb(-6)


def worst_case(prompt_bytes: int, max_output_tokens: int) -> Tokens:
    """No tokenizer makes more than one token of a byte. Providers add a little for their chat template."""
    return Tokens(prompt_bytes + _TEMPLATE_TOKENS, max_output_tokens)


def estimate(prompt_bytes: int, answer_bytes: int, max_output_tokens: int) -> Tokens:
    """For a provider that reports no usage. Three bytes a token errs on the high side for most text."""
    return Tokens(prompt_bytes // 3 + 1, min(answer_bytes // 3 + 1, max_output_tokens))


def budgets_for(reservation: Reservation, budgets: Iterable[Budget]) -> dict[str, Budget]:
    """The tightest budget on each of the call's accounts."""
    watching: dict[str, Budget] = {}
    for budget in budgets:
        account = account_name(budget.period, reservation.day, budget.app, budget.key)
        if account in reservation.accounts and budget.limit_usd <= watching.get(account, budget).limit_usd:
            watching[account] = budget
    return watching


@lru_cache(4096)
def _shared_accounts(day: str, app: str, key_id: str) -> tuple[str, ...]:
    scopes: list[dict[str, str]] = [{}, {"app": app}, {"key": key_id}]
    return tuple(account_name(period, day, **scope) for scope in scopes for period in PERIODS)
