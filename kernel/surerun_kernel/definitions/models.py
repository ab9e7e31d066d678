"""Models, and the budgets and rate limits that bound what is spent on them."""

from decimal import Decimal
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from surerun_kernel.definitions.declared import Declared, Reference, SecretUse
from surerun_kernel.definitions.values import EnvName, Money, Name, Seconds, Strict, Url, format_money

_SET_BY_SURERUN = {"model", "messages", "tools", "stream", "stream_options", "n", "max_tokens", "max_completion_tokens"}

Weight = Annotated[int, Field(ge=0, le=1_000_000, strict=True)]
PerMinute = Annotated[int, Field(ge=1, le=10**12, strict=True)]


class Rates(NamedTuple):
    """US dollars for one token."""

    input: Decimal
    output: Decimal
    cached: Decimal
    cache_write: Decimal
    cache_write_1h: Decimal


class Price(Strict):
    """US dollars."""

    input_per_million: Money
    output_per_million: Money
    cached_input_per_million: Money | None = None
    """Of input that is read from the provider's cache. By default the input price."""
    cache_write_per_million: Money | None = None
    """By default 1.25 times the input price, as Anthropic charges."""
    cache_write_1h_per_million: Money | None = None
    """Of input that is cached for an hour. By default twice the input price, as Anthropic charges."""

    @cached_property
    def rates(self) -> Rates:
        def given(price: Decimal | None, times_input: str) -> Decimal:
            return self.input_per_million * Decimal(times_input) if price is None else price

        per_million = (
            self.input_per_million,
            self.output_per_million,
            given(self.cached_input_per_million, "1"),
            given(self.cache_write_per_million, "1.25"),
            given(self.cache_write_1h_per_million, "2"),
        )
        return Rates(*(price.scaleb(-6) for price in per_million))

    @cached_property
    def version(self) -> str:
        """The rates themselves, such as `1/4/0.5/1.25/2`, so that any charge can be checked without a look-up."""
        return "/".join(format_money(rate.scaleb(6)) for rate in self.rates)


class ModelSpec(Strict):
    name: Name
    provider: Literal["openai", "anthropic", "local"] = "openai"
    model: Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """Sent to the provider as they are, such as `temperature`."""
    context_tokens: Annotated[int, Field(ge=256, strict=True)] | None = None
    """The model's window. Without it, a history is cut only after the provider has refused it as too long."""
    max_output_tokens: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] | None = None
    """The most that the model can write in one answer. A call's own limit is lowered to it."""
    weights: Annotated[dict[Name, Weight], Field(max_length=16)] = Field(default_factory=dict)
    """The Models that share this one's calls. Its own weight is 1 unless it is listed."""
    fallbacks: Annotated[tuple[Name, ...], Field(max_length=8)] = ()
    """The Models that are tried in turn once those have failed."""

    @property
    def alternates(self) -> list[str]:
        """The other Models that may answer in this one's place."""
        return [name for name in dict.fromkeys([*self.weights, *self.fallbacks]) if name != self.name]

    @field_validator("parameters")
    @classmethod
    def _leave_the_protocol_alone(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(parameters.keys() & _SET_BY_SURERUN):
            raise ValueError(f"Surerun sets `{taken[0]}` itself; an app's `limits.max_output_tokens` bounds the answer")
        return parameters


class Model(ModelSpec, Declared):
    kind: Literal["Model"] = "Model"
    base_url: Url | None = None
    api_key_env: EnvName | None = None
    price: Price | None = None
    timeout: Seconds = 120
    """The longest silence from the provider."""

    @model_validator(mode="after")
    def _has_an_address(self) -> Self:
        if self.provider == "local" and (self.base_url or self.api_key_env):
            raise ValueError("a local model takes no `base_url` or `api_key_env`; for a server, use `provider: openai`")
        if self.provider != "local" and not self.base_url:
            raise ValueError("`base_url` is missing; for OpenAI itself it is https://api.openai.com/v1")
        return self

    @model_validator(mode="after")
    def _has_a_route(self) -> Self:
        if not any({self.name: 1, **self.weights}.values()):
            raise ValueError("every weight is 0, so no Model would get a call; raise one")
        if self.name in self.fallbacks:
            raise ValueError("a Model cannot be its own fallback; remove it from `fallbacks`")
        return self

    def references(self) -> list[Reference]:
        shares = [Reference("Model", name, ("weights", name)) for name in self.weights]
        return shares + [Reference("Model", name, ("fallbacks", n)) for n, name in enumerate(self.fallbacks)]

    def restricts(self, before: Self | None) -> bool:
        """A request that follows the change is never sent to the old address, or charged the old price."""
        return before is not None

    def secrets(self) -> list[SecretUse]:
        return [SecretUse(self.api_key_env, self.base_url or "", ("api_key_env",))] if self.api_key_env else []


class Budget(Declared):
    kind: Literal["Budget"] = "Budget"
    name: Name
    limit_usd: Money
    period: Literal["day", "month", "total"] = "month"
    """Days and months are UTC's."""
    app: Name | None = None
    key: Name | None = None
    """A key's id."""

    @model_validator(mode="after")
    def _has_one_scope(self) -> Self:
        if self.app and self.key:
            raise ValueError("narrow a budget by `app` or by `key`, not both")
        return self

    def references(self) -> list[Reference]:
        return [Reference("App", self.app, ("app",))] if self.app else []

    def restricts(self, before: Self | None) -> bool:
        return True


class RateLimit(Declared):
    """Of model calls. It is the whole tenant's, unless `key` or `per_key` narrows it."""

    kind: Literal["RateLimit"] = "RateLimit"
    name: Name
    requests_per_minute: PerMinute | None = None
    tokens_per_minute: PerMinute | None = None
    """Input and output."""
    key: Name | None = None
    """A key's id."""
    per_key: bool = False
    """Each key has this limit for itself."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not (self.requests_per_minute or self.tokens_per_minute):
            raise ValueError("give `requests_per_minute`, `tokens_per_minute` or both")
        return self

    def restricts(self, before: Self | None) -> bool:
        return True
