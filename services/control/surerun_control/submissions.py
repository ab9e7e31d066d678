"""Checking what a caller asks of a new run."""

import hashlib
import json
import re

from surerun import jsonform
from surerun.v1.content_pb2 import Content
from surerun.v1.runs_pb2 import Principal
from surerun_internal.v1.gateways_pb2 import Identity
from surerun_kernel import json_schemas
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.definitions.values import LONGEST_SECONDS, parse_duration
from surerun_kernel.errors import Invalid, TooLarge
from surerun_kernel.identity import Caller

LARGEST_INPUT = 4 * 1024 * 1024
_LARGEST_PRINCIPAL = 64 * 1024
_LONGEST_LABEL = 255


def label(what: str, text: str) -> str:
    if len(text) > _LONGEST_LABEL or not text.isprintable():
        raise Invalid(f"{what} has at most {_LONGEST_LABEL} characters, all of them printable.")
    return text


def seconds(duration: str, name: str = "deadline") -> float | None:
    try:
        value = parse_duration(duration) if duration else None
    except ValueError as error:
        raise Invalid(f"`{name}`: {error}.") from None
    if value is not None and not 0 < value <= LONGEST_SECONDS:
        raise Invalid(f"`{name}` must be more than zero and at most a year.")
    return value


def page(limit: int, token: str, largest: int = 1000) -> tuple[int, int]:
    """The size of a page, and the number below which it starts, or 0."""
    if limit > largest:
        raise Invalid(f"`limit` is at most {largest}. Follow `next_page_token` for more.")
    if not re.fullmatch(r"[0-9]{0,18}", token):
        raise Invalid("`page_token` must be the `next_page_token` of the page before.")
    return limit or 100, int(token or 0)


def content(json_text: str) -> Content | None:
    return Content(json=json_text) if json_text else None


def value_of(given: Content, name: str = "input") -> object:
    if (size := given.ByteSize()) > LARGEST_INPUT + 8:
        raise TooLarge(
            f"The input has {size / 2**20:.1f} MiB, and the limit is {LARGEST_INPUT // 2**20} MiB."
            " Give the app a tool that reads the data in parts."
        )
    match given.WhichOneof("kind"):
        case "text":
            return given.text
        case "json":
            try:
                return jsonform.parse(given.json)
            except ValueError as error:
                raise Invalid(f"`{name}`: {error}.") from None
    raise Invalid(f"`{name}` is missing. Give text or any JSON value.")


def misfit(manifest: Manifest, value: object) -> str:
    if manifest.input_validator is None or not (problems := json_schemas.misfit(manifest.input_validator, value)):
        return ""
    hint = " It was sent as text; `surerun run` sends JSON with --input-json." if isinstance(value, str) else ""
    return f"The input does not fit the `input_schema` of `{manifest.app.name}`: {problems}.{hint}"


def identity_of(caller: Caller, principal: Principal | None) -> Identity:
    """Acting for someone else gives the run that subject's groups, and none of the key's own."""
    identity = Identity(subject=caller.subject, actor=caller.subject, scopes=sorted(caller.scopes))
    if principal is None:
        identity.groups.extend(caller.groups)
        return identity
    caller.require("delegate")
    if not principal.subject or principal.ByteSize() > _LARGEST_PRINCIPAL:
        raise Invalid("`on_behalf_of` needs a `subject`, and holds at most 64 KiB.")
    identity.subject = label("A subject", principal.subject)
    identity.groups.extend(label("A group", group) for group in principal.groups)
    if principal.HasField("attributes"):
        if not isinstance(value_of(principal.attributes, "on_behalf_of.attributes"), dict):
            raise Invalid("`on_behalf_of.attributes` must be a JSON object.")
        identity.attributes = principal.attributes.json
    return identity


def digest(caller: Caller, principal: Principal | None, *parts: object) -> bytes:
    """The same JSON is the same request, however it is spaced and ordered."""
    behalf = principal and [principal.subject, sorted(principal.groups), json.loads(principal.attributes.json or "{}")]
    return hashlib.sha256(json.dumps([caller.subject, behalf, *parts], sort_keys=True).encode()).digest()
