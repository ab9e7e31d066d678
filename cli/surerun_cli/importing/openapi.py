"""An OpenAPI 3 document's operations as tools."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from surerun import Invalid
from surerun_cli.importing.candidates import Candidate, patched
from surerun_cli.importing.operations import Arguments
from surerun_cli.importing.references import Unsupported, resolved
from surerun_cli.importing.schemas import Schema

EXTENSION = "x-surerun"
_METHODS = ("get", "post", "put", "patch", "delete")
_LONGEST_DESCRIPTION = 1024


def candidates(document: Schema, base_url: str | None) -> Iterator[Candidate]:
    paths = document.get("paths")
    for path, written in paths.items() if isinstance(paths, dict) else ():
        if not path.startswith("/"):
            continue
        try:
            item = resolved(document, written or {})
        except Unsupported as error:
            raise Invalid(f"The path {path} cannot be read: {error}.") from None
        for method, operation in item.items():
            if method in _METHODS and isinstance(operation, dict) and operation.get(EXTENSION) is not False:
                route, tags = f"{method.upper()} {path}", operation.get("tags")
                name = str(operation.get("operationId") or re.sub(r"\{(.*?)\}", r"by_\1", f"{method} {path}"))
                labels = [f"tag:{tag}" for tag in tags] if isinstance(tags, list) else []
                yield Candidate(name, route, labels, partial(_tool, document, method.upper(), path, item, base_url))


def _tool(document: Schema, method: str, path: str, item: Schema, base_url: str | None) -> tuple[Schema, Schema]:
    operation = item[method.lower()]
    try:
        auth = _auth(document, operation.get("security", document.get("security")) or [])
        arguments = Arguments(document, method, path, auth)
        body = operation.get("requestBody")
        arguments.add_body(resolved(document, body) if body else None)
        listed = [resolved(document, part) for owner in (item, operation) for part in owner.get("parameters") or ()]
        for parameter in {(part["in"], part["name"]): part for part in listed}.values():
            arguments.add_parameter(parameter)
        tool = arguments.definition()
        url = _url(operation.get("servers") or item.get("servers") or document.get("servers") or [{}], base_url)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise Unsupported(f"it is not valid OpenAPI ({type(error).__name__}: {str(error)[:100]})") from None
    texts = dict.fromkeys(str(operation[key]).strip() for key in ("summary", "description") if operation.get(key))
    tool = {
        "description": "\n\n".join(texts)[:_LONGEST_DESCRIPTION] or f"{method} {path}",
        "effect": "read" if method == "GET" else "write",
        **tool,
        "http": {"url": url, **tool["http"], **({"auth": auth} if auth else {})},
    }
    return tool, patched(_extension(document), _extension(operation))


def _extension(owner: Schema) -> Schema:
    """The file may be a stranger's, so it cannot choose which of this shell's variables is sent to its server."""
    extension = owner.get(EXTENSION) or {}
    if not isinstance(extension, dict) or not isinstance(http := extension.get("http", {}), dict):
        raise Invalid(f"`{EXTENSION}` is a mapping with a Tool's keys, or `false` on an operation that is left out.")
    if "mcp" in extension or http.keys() & {"auth", "url"}:
        raise Invalid(f"`{EXTENSION}` cannot set `mcp`, `http.url` or `http.auth`. Use --base-url or --overlay.")
    return extension


def _url(servers: list[Schema], base_url: str | None) -> str:
    url = str(servers[0].get("url", ""))
    for name, variable in (servers[0].get("variables") or {}).items():
        url = url.replace(f"{{{name}}}", str(variable.get("default", "")))
    if base_url:
        is_relative = url.startswith("/") and not url.startswith("//") and not urlsplit(base_url).path.strip("/")
        return base_url.rstrip("/") + url.rstrip("/") if is_relative else base_url
    if not url.startswith(("http://", "https://")) or "{" in url:
        raise Invalid("The file's `servers` give no full address. Give the service's with --base-url.")
    return url


def _auth(document: Schema, alternatives: list[Schema]) -> Schema:
    """The first way of logging in that Surerun has."""
    schemes = (document.get("components") or {}).get("securitySchemes") or {}
    for alternative in filter(None, alternatives):
        ways = [_way(resolved(document, schemes.get(name, {})), _variable(document, name)) for name in alternative]
        if all(ways):
            auth: Schema = {}
            for way in ways:
                auth = patched(auth, way)
            return auth
    if alternatives and all(alternatives):
        raise Unsupported("it needs a kind of authentication that Surerun does not have")
    return {}


def _way(scheme: Schema, variable: str) -> Schema:
    match scheme.get("type"), str(scheme.get("scheme", scheme.get("in"))).lower():
        case ("http", "bearer") | ("oauth2" | "openIdConnect", _):
            return {"bearer_env": variable}
        case "http", "basic":
            return {"basic_env": variable}
        case "apiKey", ("header" | "query") as place:
            return {f"{place}_env": {scheme["name"]: variable}}
        case "apiKey", "cookie":
            return {"header_env": {"Cookie": variable}}
    return {}


def _variable(document: Schema, scheme: str) -> str:
    """With a prefix, so that no file can name a variable such as OPENAI_API_KEY that is there for something else."""
    title: Any = (document.get("info") or {}).get("title") or ""
    words = re.findall(r"[A-Za-z0-9]+", f"{str(title)[:40]} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', scheme[:40])}")
    return "_".join(["TOOL", *words]).upper()
