"""Where an app's notifications go, and what they say. All of this is a binding, outside the release."""

import base64
from collections.abc import Callable
from string import Template
from typing import Annotated, Literal, Self, get_args

import orjson
from pydantic import Field, JsonValue, TypeAdapter, field_validator, model_validator

from surerun.jsonform import nearest
from surerun_kernel.definitions.declared import SecretUse
from surerun_kernel.definitions.values import EnvName, Strict, Url

Occasion = Literal["succeeded", "failed", "cancelled", "approval_wait", "needs_attention"]

QUOTED_VALUES = frozenset({"output", "error"})
"""These hold users' content, and are fetched only for a template that names them."""
VALUES = QUOTED_VALUES | {"summary", "tenant", "app", "run", "release", "status", "step", "code", "cost_usd", "time"}
_LARGEST_TEMPLATE = 16 * 1024


class Notify(Strict):
    url: Url | None = None
    url_env: EnvName | None = None
    """For a URL that is itself a secret, as Slack's are."""
    secret_env: EnvName | None = None
    """The signing secret."""
    on: Annotated[tuple[Occasion, ...], Field(min_length=1)] = get_args(Occasion)
    text: str = "$summary"
    body: dict[str, JsonValue] | None = None
    """In place of the default body and its `text`."""
    escape: Literal["slack", "none"] = "slack"

    @field_validator("text", "body")
    @classmethod
    def _names_known_values(cls, template: JsonValue) -> JsonValue:
        if len(orjson.dumps(template)) > _LARGEST_TEMPLATE:
            raise ValueError("a template has at most 16 KiB")
        if unknown := sorted(names_in(template) - VALUES):
            hint = nearest(unknown[0], VALUES).rstrip("?") or f" The values are: {', '.join(sorted(VALUES))}"
            raise ValueError(f"there is no value `{unknown[0][:40]}`.{hint}")
        return template

    @model_validator(mode="after")
    def _can_be_told_from_a_forgery(self) -> Self:
        if bool(self.url) == bool(self.url_env):
            raise ValueError("give either `url`, or `url_env` for a URL that is a secret")
        if self.url and not self.secret_env:
            raise ValueError("`secret_env` is missing; it names the variable that holds the signing secret")
        if self.url_env == self.secret_env:
            raise ValueError("`url_env` and `secret_env` must name different variables")
        return self

    def secrets(self) -> list[SecretUse]:
        uses = {"url_env": (self.url_env, "its own server"), "secret_env": (self.secret_env, self.url or "`url_env`")}
        return [SecretUse(variable, to, ("notify", key)) for key, (variable, to) in uses.items() if variable]

    def secret_problem(self, variable: str, secret: str) -> str:
        try:
            if variable == self.url_env:
                TypeAdapter(Url).validate_python(secret)
            elif variable == self.secret_env:
                signing_key(secret)
        except ValueError:
            if variable == self.url_env:
                return "must hold an http:// or https:// URL, with no spaces, user name or password"
            return 'must hold `whsec_` and 24 or more bytes in base64, as from "whsec_$(openssl rand -base64 32)"'
        return ""


def signing_key(secret: str) -> bytes:
    """Of a secret in the form that Standard Webhooks gives it."""
    if len(key := base64.b64decode(secret.removeprefix("whsec_"), validate=True)) < 24:
        raise ValueError("the secret is too short")
    return key


def map_texts(template: JsonValue, change: Callable[[Template], str]) -> JsonValue:
    """Only strings are templates, so no value can alter the structure around it."""
    if isinstance(template, dict):
        return {key: map_texts(value, change) for key, value in template.items()}
    if isinstance(template, list):
        return [map_texts(value, change) for value in template]
    return change(Template(template)) if isinstance(template, str) else template


def names_in(template: JsonValue) -> set[str]:
    names: set[str] = set()

    def note(text: Template) -> str:
        if not text.is_valid():
            raise ValueError("write a value as $run or ${run}, and a dollar sign as $$")
        names.update(text.get_identifiers())
        return ""

    map_texts(template, note)
    return names
