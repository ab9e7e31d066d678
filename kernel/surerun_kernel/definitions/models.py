"""Models, and the budgets that bound what is spent on them."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from surerun_kernel.definitions.declared import Declared, Reference, SecretUse
from surerun_kernel.definitions.values import EnvName, Money, Name, Seconds, Strict, Url

_SET_BY_SURERUN = {"model", "messages", "tools", "stream", "stream_options", "n", "max_tokens", "max_completion_tokens"}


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
