"""The HTTP request that a call becomes. An argument is only ever data in it: it cannot choose the host, the shape of
the path, or another parameter or header. Nothing here does I/O, and what cannot be built raises `ValueError`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode

import orjson
from multidict import CIMultiDict
from yarl import URL

from surerun import jsonform
from surerun_kernel.definitions.endpoints import HttpEndpoint, Lookup, check_header_name
from surerun_kernel.definitions.templates import OPERATION_KEY, as_text, template
from surerun_tool_gateway.backends.abstract import Dispatch
from surerun_tool_gateway.backends.credentials import Credentials

_LONGEST_TEXT = 8000  # of a URL or a header: common servers refuse more
_CONTENT_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}
_base = lru_cache(4096)(URL)

Pairs = list[tuple[str, str]]


class Request(NamedTuple):
    method: str
    url: URL
    headers: CIMultiDict[str]
    body: bytes | None


def call_request(endpoint: HttpEndpoint, dispatch: Dispatch, credentials: Credentials) -> Request:
    body: bytes | None
    headers = CIMultiDict({"Content-Type": "application/json"})
    if endpoint.is_plain and not credentials.query:
        url, body = _base(endpoint.url), _json(dispatch.arguments)
    else:
        values = template_values(dispatch)
        rest = {name: value for name, value in dispatch.arguments.items() if name not in endpoint.names}
        body, rest = _body(endpoint, dispatch, rest)
        query = [*_query(endpoint.query, values), *credentials.query.items()]
        _check_strangers(rest, dispatch, [*_base(endpoint.url).query, *endpoint.query, *credentials.query])
        url = _url(endpoint.url, endpoint.path, values, [*query, *_fields(rest)])
        headers = CIMultiDict({} if body is None else {"Content-Type": _CONTENT_TYPES[endpoint.encoding]})
        headers.update(_headers(endpoint.headers, values))
    headers[endpoint.idempotency_header] = dispatch.operation_key
    return Request(endpoint.method, url, _signed(headers, dispatch, credentials), body)


def lookup_request(endpoint: HttpEndpoint, lookup: Lookup, dispatch: Dispatch, credentials: Credentials) -> Request:
    values = template_values(dispatch)
    url = _url(endpoint.url, lookup.path, values, [*_query(lookup.query, values), *credentials.query.items()])
    fixed = {name: text for name, text in endpoint.headers.items() if not template(text).names}
    headers = CIMultiDict(_headers(fixed | lookup.headers, values))
    headers.popall("Content-Type", None)
    return Request("GET", url, _signed(headers, dispatch, credentials), None)


def template_values(dispatch: Dispatch) -> dict[str, Any]:
    return {**dispatch.arguments, OPERATION_KEY: dispatch.operation_key}


def check_header(name: str, value: str) -> str:
    if not value.isprintable() or len(value) > _LONGEST_TEXT:
        raise ValueError(f"the header {name} must be one line of at most {_LONGEST_TEXT} printable characters")
    return value


def _json(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # an integer beyond 64 bits
        return jsonform.dumps(value).encode()


def _signed(headers: CIMultiDict[str], dispatch: Dispatch, credentials: Credentials) -> CIMultiDict[str]:
    for name, value in dispatch.headers.items():
        headers[check_header_name(name)] = check_header(name, value)
    if credentials.headers:
        headers.update(credentials.headers)
    return headers


def _body(endpoint: HttpEndpoint, dispatch: Dispatch, rest: dict[str, Any]) -> tuple[bytes | None, dict[str, Any]]:
    """The body, and the arguments that it leaves for the query."""
    if endpoint.encoding == "none" or (endpoint.body_from and endpoint.body_from not in dispatch.arguments):
        return None, rest
    content: Any = rest
    if endpoint.body_from:
        content = dispatch.arguments[endpoint.body_from]
    left = {name: value for name, value in rest.items() if name != endpoint.body_from} if endpoint.body_from else {}
    if endpoint.encoding == "json":
        return _json(content), left
    if not isinstance(content, dict):
        raise ValueError(f"the argument `{endpoint.body_from}` must be an object, to be sent as a form")
    if not endpoint.body_from:
        _check_strangers(content, dispatch, ())
    return urlencode(list(_fields(content))).encode(), left


def _check_strangers(names: Iterable[str], dispatch: Dispatch, taken: Iterable[str]) -> None:
    """An open schema lets a model name arguments. Servers read `ID` and `id[ne]` as another value for `id`."""
    declared, fixed = dispatch.spec.parameters.get("properties"), set(taken)
    stems = Counter(_stem(name) for name in (*fixed, *dispatch.arguments))
    for name in names:
        if name in fixed or (stems[_stem(name)] > 1 and not (isinstance(declared, dict) and name in declared)):
            raise ValueError(f"the argument `{name[:64]}` would override another parameter. Leave it out")


def _stem(name: str) -> str:
    return re.split(r"[\[.]", name, maxsplit=1)[0].strip().casefold()


def _url(base: str, path: str | None, values: Mapping[str, Any], query: Pairs) -> URL:
    url = _base(base)
    raw_path = url.raw_path.rstrip("/") + _path(path, values) if path else url.raw_path
    raw_query = "&".join(filter(None, [url.raw_query_string, urlencode(query, quote_via=quote)]))
    if len(raw_path) + len(raw_query) > _LONGEST_TEXT:
        raise ValueError(f"its URL would be longer than {_LONGEST_TEXT} characters. Give shorter arguments")
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=raw_path, query_string=raw_query, encoded=True
    )


def _path(text: str, values: Mapping[str, Any]) -> str:
    path = quote(template(text).fill(values, _segment), safe="/%:@!$&'()*+,;=")
    if {".", ".."} & set(path.split("/")):
        raise ValueError("the arguments would make a part of the path . or ..")
    return path


def _segment(name: str, text: str) -> str:
    """Escaping is not enough, since many servers and proxies decode a path before they route it, and some twice."""
    decoded = unquote(text)
    if not decoded.partition(";")[0].strip(". ") or re.search(r"[/\\\x00-\x1f\x7f]", decoded):
        raise ValueError(
            f"the argument `{name}` is a part of the path, so it cannot be empty, be only dots, or hold a slash "
            "or a control character"
        )
    return quote(text, safe="")


def _query(templates: Mapping[str, str], values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, text in templates.items():
        place = template(text).only_place
        if place and not (place.separator and values.get(place.name)):
            yield from _fields({name: values.get(place.name)})
        else:
            yield name, template(text).fill(values)


def _fields(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """A list repeats its name, an object nests as `a[b]`, and null is left out."""
    for key, value in values.items():
        name = f"{prefix}[{key}]" if prefix else key
        if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _fields(value, name)
        else:
            items = value if isinstance(value, list) else [value]
            yield from ((name, as_text(item)) for item in items if item is not None)


def _headers(templates: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: check_header(name, template(text).fill(values))
        for name, text in templates.items()
        if not ((place := template(text).only_place) and values.get(place.name) is None)
    }
