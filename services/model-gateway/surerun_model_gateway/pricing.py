"""What a call costs, and the most that it can cost. Money is exact: nothing here rounds."""

from decimal import Decimal
from typing import NamedTuple

from surerun_kernel.definitions.models import Price
from surerun_model_gateway.calls import Demand, Refused, Target
from surerun_model_gateway.formats.demands import unbounded_parameter
from surerun_model_gateway.providers.abstract import Tokens

FREE = Decimal(0)
DEFAULT_OUTPUT_TOKENS = 4096
FEWEST_OUTPUT_TOKENS = 256
IMAGE_TOKENS = 50_000
"""Above the dearest known case, eight tiles for gpt-4o-mini: 2,833 + 8 * 5,667 = 48,169."""

_SHORTEST_CACHED_PROMPT = 1024
_TEMPLATE_TOKENS = 256
_ANTHROPIC_TEMPLATE_TOKENS = 1024  # it adds a system prompt of its own to a request with tools


class Quote(NamedTuple):
    """A call's worst case at one target."""

    input_cost: Decimal
    token_cost: Decimal
    """Of raising the output limit by one."""
    output_limit: int

    @property
    def amount(self) -> Decimal:
        return self.input_cost + self.token_cost * self.output_limit

    def within(self, left: Decimal) -> "Quote | None":
        """With an output limit that fits into `left`. While it can, it leaves room for three more such calls."""
        affordable = int((left - self.input_cost) // self.token_cost) if self.token_cost else 0
        if not FEWEST_OUTPUT_TOKENS <= affordable < self.output_limit:
            return None
        return self._replace(output_limit=max(affordable // 4, min(affordable, 1024)))


def cost(price: Price | None, tokens: Tokens) -> Decimal:
    if price is None:
        return FREE
    rates = price.rates
    total = rates.output * tokens.output
    plain = tokens.input
    if tokens.cached or tokens.cache_write or tokens.cache_write_1h:
        total += rates.cached * tokens.cached
        total += rates.cache_write * tokens.cache_write + rates.cache_write_1h * tokens.cache_write_1h
        plain = max(plain - tokens.cached - tokens.cache_write - tokens.cache_write_1h, 0)
    return total + rates.input * plain


def quote(target: Target, demand: Demand) -> Quote:
    """No tokenizer makes more than one token of a byte. The quote is a true bound once `check_bounded` has passed."""
    spec, price = target.spec, target.binding.price
    if demand.output_limit is not None:
        limit = min(demand.output_limit, spec.max_output_tokens or demand.output_limit)
    else:
        limit = spec.max_output_tokens or min(DEFAULT_OUTPUT_TOKENS, (spec.context_tokens or 10**9) // 2)
    if price is None:
        return Quote(FREE, FREE, limit)
    tokens = demand.prompt_bytes + demand.images * IMAGE_TOKENS
    tokens += _ANTHROPIC_TEMPLATE_TOKENS if spec.provider == "anthropic" else _TEMPLATE_TOKENS
    if spec.parameters:
        tokens += len(spec.model_dump_json(include={"parameters"}).encode())
    if demand.opaque:
        tokens = max(tokens, spec.context_tokens or 0)
    rates = price.rates
    rate = max(rates.input, rates.cached)
    if demand.writes_cache or "cache_control" in spec.parameters:
        rate = max(rate, rates.cache_write, rates.cache_write_1h)
    elif price.cache_write_per_million is not None or tokens > _SHORTEST_CACHED_PROMPT:
        # Some providers write to their cache unasked, and `cost` charges for that with or without a given price.
        rate = max(rate, rates.cache_write)
    return Quote(rate * tokens, rates.output * max(demand.choices, 1), limit)


def check_bounded(target: Target, demand: Demand) -> None:
    """Under a budget, a call whose cost has no bound is refused."""
    spec = target.spec
    if target.binding.price is None:
        raise Refused(
            "model_unpriced",
            f"Model `{spec.name}` has no price, so no budget or cost limit could bound it. Add `price`.",
        )
    what = demand.unbounded
    if spec.parameters and (parameter := unbounded_parameter(spec.parameters)):
        what = f"{parameter} in the `parameters` of Model `{spec.name}`"
    if what:
        raise Refused(
            "cost_unbounded", f"A budget applies to this call, and what {what} may cost has no bound. Leave it out."
        )
    if demand.opaque and not spec.context_tokens:
        raise Refused(
            "cost_unbounded",
            f"A budget applies to this call, and only the model's window bounds what {demand.opaque} may cost."
            f" Set `context_tokens` on Model `{spec.name}`.",
        )


def estimate(demand: Demand, answer_bytes: int, output_limit: int) -> Tokens:
    """For a provider that reports no usage. Three bytes a token errs on the high side for most text."""
    return Tokens(demand.prompt_bytes // 3 + 1, min(answer_bytes // 3 + 1, output_limit * demand.choices))
