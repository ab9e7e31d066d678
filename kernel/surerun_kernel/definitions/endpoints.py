"""Where a tool is carried out. All of this is a binding, outside the release."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from surerun_kernel.definitions.declared import Path, SecretUse
from surerun_kernel.definitions.templates import OPERATION_KEY, TemplateText, template
from surerun_kernel.definitions.values import EnvName, Name, Seconds, Strict, Url

_FRAMING = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect"}


def check_header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,200}", name):
        raise ValueError("a header's name has letters, digits and signs such as - and _, and no spaces or colons")
    if name.lower() in _FRAMING:
        raise ValueError(f"Surerun sets the header {name} itself")
    return name


def _check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if name.lower() in ("authorization", "proxy-authorization"):
            raise ValueError("a secret never goes in the file: name an environment variable under `auth`")
        if not value.isprintable():
            raise ValueError(f"the value of {name} must be one line of printable text")
    return headers


def _check_path(path: str) -> str:
    written = "".join(part if isinstance(part, str) else "_" for part in template(path).parts)
    if not written.startswith("/") or re.search(r"[?#\\\0- ]", written) or {".", ".."} & set(written.split("/")):
        raise ValueError("a path starts with / and has no spaces, ?, # or .. in it. Its query goes under `query`")
    return path


HeaderName = Annotated[str, AfterValidator(check_header_name)]
Headers = Annotated[dict[HeaderName, TemplateText], AfterValidator(_check_headers)]
PathTemplate = Annotated[TemplateText, AfterValidator(_check_path)]


class Auth(Strict):
    """Each value names an environment variable, which `apply` reads once. A backend may need several."""

    bearer_env: EnvName | None = None
    basic_env: EnvName | None = None
    """Holds `user:password`."""
    header_env: dict[HeaderName, EnvName] = Field(default_factory=dict)
    query_env: dict[str, EnvName] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_authorization(self) -> Self:
        own = any(name.lower() == "authorization" for name in self.header_env)
        if bool(self.bearer_env) + bool(self.basic_env) + own > 1:
            raise ValueError("two of these would set the Authorization header. Keep one")
        return self

    def secrets(self, url: str, path: Path) -> list[SecretUse]:
        places: dict[Path, str | None] = {
            ("bearer_env",): self.bearer_env,
            ("basic_env",): self.basic_env,
            **{("header_env", name): variable for name, variable in self.header_env.items()},
            **{("query_env", name): variable for name, variable in self.query_env.items()},
        }
        return [SecretUse(variable, url, (*path, *place)) for place, variable in places.items() if variable]


class Lookup(Strict):
    """A GET that can prove that a write happened."""

    path: PathTemplate | None = None
    query: dict[str, TemplateText] = Field(default_factory=dict)
    headers: Headers = Field(default_factory=dict)
    at: str = ""
    """The dotted path, in the JSON answer, of the record or the list of records."""
    match: dict[str, TemplateText]
    """What a record holds, by dotted path, if it is this write's."""

    @model_validator(mode="after")
    def _identifies_the_write(self) -> Self:
        """A backend may ignore a query parameter that it does not know, and list every record."""
        if not self.match or not (_names(self.match.values()) or OPERATION_KEY in template(self.path or "").names):
            raise ValueError('`match` must tell this write from every other, as in `match: {reference: "{$key}"}`')
        return self

    @property
    def names(self) -> frozenset[str]:
        return _names([self.path or "", *self.query.values(), *self.headers.values(), *self.match.values()])


class HttpEndpoint(Strict):
    url: Url
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"] = "POST"
    path: PathTemplate | None = None
    """Appended to `url`."""
    query: dict[str, TemplateText] = Field(default_factory=dict)
    headers: Headers = Field(default_factory=dict)
    body: Literal["json", "form", "none"] | None = None
    """Without it, GET and DELETE have none and the rest JSON. What no template or body takes goes in the query."""
    body_from: str | None = None
    """The argument that is the whole body."""
    auth: Auth | None = None
    timeout: Seconds = 30
    idempotency_header: HeaderName = "Idempotency-Key"
    lookup: Lookup | None = None

    @field_validator("url")
    @classmethod
    def _is_fixed(cls, url: str) -> str:
        if "{" in url:
            raise ValueError("arguments cannot go in `url`. Put the part that has them under `path` or `query`")
        return url

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.body_from and self.body == "none":
            raise ValueError("`body_from` names a body, and `body: none` says that there is none. Remove one")
        if self.lookup and self.method == "GET" and self.lookup.path == self.path:
            raise ValueError("this lookup would repeat the write. Give it the `path` of a read")
        return self

    @cached_property
    def names(self) -> frozenset[str]:
        """Those that the request's templates take."""
        return _names([self.path or "", *self.query.values(), *self.headers.values()])

    @property
    def arguments(self) -> set[str]:
        """All that are named, by the lookup too."""
        return {*self.names, *(self.lookup.names if self.lookup else ()), self.body_from or ""} - {"", OPERATION_KEY}

    @cached_property
    def encoding(self) -> Literal["json", "form", "none"]:
        return self.body or ("none" if self.method in ("GET", "DELETE") and not self.body_from else "json")

    @cached_property
    def is_plain(self) -> bool:
        """The arguments, as JSON, go to `url` as it is."""
        return self.encoding == "json" and not (self.path or self.query or self.headers or self.body_from)


class McpServer(Strict):
    url: Url | None = None
    """Speaks streamable HTTP."""
    headers: Annotated[dict[HeaderName, str], AfterValidator(_check_headers)] = Field(default_factory=dict)
    auth: Auth | None = None
    command: Name | None = None
    """The operator's name for a program that speaks over stdio. It is never a command line."""
    secrets_env: tuple[EnvName, ...] = ()
    """Variables that the program gets, under the same names."""
    timeout: Seconds = 30

    @field_validator("command", mode="before")
    @classmethod
    def _is_no_command_line(cls, command: object) -> object:
        if isinstance(command, list) or (isinstance(command, str) and re.search(r"[ /]", command)):
            raise ValueError("give the name under which the operator lists the command in SURERUN_MCP_COMMANDS")
        return command

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("give the server's `url`, or else a `command` that the operator has listed")
        if (self.url and self.secrets_env) or (self.command and (self.auth or self.headers)):
            raise ValueError("`auth` and `headers` go with `url`, and `secrets_env` goes with `command`")
        return self

    def secrets(self) -> list[SecretUse]:
        if self.url and self.auth:
            return self.auth.secrets(self.url, ("mcp", "auth"))
        return [SecretUse(name, f"stdio:{self.command}", ("mcp", "secrets_env")) for name in self.secrets_env]


class McpEndpoint(McpServer):
    tool: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The server's name for the tool, if that is not the definition's."""
    errors: Literal["unknown", "not_committed"] = "unknown"
    """What the server's errors say of a write. Most servers report a refusal and a crash halfway in the same way."""

    @cached_property
    def server(self) -> str:
        """Equal for the tools that can share a session."""
        return self.model_dump_json(include=set(McpServer.model_fields))


class Endpoints(Strict):
    """The part of a Tool that says how it is reached."""

    http: HttpEndpoint | None = None
    mcp: McpEndpoint | None = None

    @model_validator(mode="after")
    def _has_one_endpoint(self) -> Self:
        if bool(self.http) == bool(self.mcp):
            raise ValueError("say how the tool is reached, with either `http: {url: ...}` or `mcp: {url: ...}`")
        return self

    @property
    def has_lookup(self) -> bool:
        return bool(self.http and self.http.lookup)

    def endpoint_secrets(self) -> list[SecretUse]:
        if self.http and self.http.auth:
            return self.http.auth.secrets(self.http.url, ("http", "auth"))
        return self.mcp.secrets() if self.mcp else []


def _names(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(name for text in texts for name in template(text).names)
