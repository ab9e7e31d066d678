"""The kinds of definition.

A `...Spec` is the part that a release pins. The rest (addresses, credentials and prices) is a binding, which can
change without making a new release.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from surerun_kernel.definitions.values import EnvName, JsonSchema, Money, Name, Seconds, Strict, ToolName, Url

_SET_BY_SURERUN = {"model", "messages", "tools", "stream", "stream_options", "n", "max_tokens", "max_completion_tokens"}


class Price(Strict):
    """US dollars."""

    input_per_million: Money
    output_per_million: Money


class ModelSpec(Strict):
    name: Name
    provider: Literal["openai", "local"] = "openai"
    model: Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """Sent to the provider as they are, such as `temperature`."""

    @field_validator("parameters")
    @classmethod
    def _leave_the_protocol_alone(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(parameters.keys() & _SET_BY_SURERUN):
            raise ValueError(f"Surerun sets `{taken[0]}` itself; an app's `limits.max_output_tokens` bounds the answer")
        return parameters


class Model(ModelSpec):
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


class Budget(Strict):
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


class HttpEndpoint(Strict):
    url: Url
    timeout: Seconds = 30


class ToolSpec(Strict):
    name: ToolName
    description: str = ""
    parameters: JsonSchema = Field({"type": "object", "properties": {}})
    effect: Literal["read", "write"] = "write"
    idempotent: bool = False
    """The backend honours `Idempotency-Key`."""
    max_result_bytes: Annotated[int, Field(ge=256, le=8 * 1024 * 1024, strict=True)] = 1024 * 1024
    """A longer result is cut, and says so."""


class Tool(ToolSpec):
    kind: Literal["Tool"] = "Tool"
    http: HttpEndpoint


class Limits(Strict):
    steps: Annotated[int, Field(ge=1, le=10_000, strict=True)] = 30
    """Model turns and tool calls together."""
    max_output_tokens: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] = 4096
    """Of each model turn."""
    cost_usd: Money | None = None
    deadline: Seconds | None = None
    attempts: Annotated[int, Field(ge=1, le=20, strict=True)] = 5
    """Of each step whose failure may pass."""


class App(Strict):
    kind: Literal["App"] = "App"
    name: Name
    model: Name
    prompt: str = ""
    tools: Annotated[tuple[ToolName, ...], Field(max_length=512)] = ()
    limits: Limits = Field(default_factory=Limits)

    @field_validator("tools")
    @classmethod
    def _each_once(cls, tools: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tools))


Definition = Model | Budget | Tool | App
KINDS: dict[str, type[Definition]] = {"Model": Model, "Budget": Budget, "Tool": Tool, "App": App}
