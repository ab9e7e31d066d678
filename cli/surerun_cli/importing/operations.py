"""One OpenAPI operation's parameters and body, as a tool's arguments and the templates that send them."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, quote

from surerun_cli.importing.references import Unsupported, resolved
from surerun_cli.importing.schemas import Converter, Schema

_NOT_PARAMETERS = {"accept", "content-type", "authorization", "content-length", "host"}
_SEPARATORS = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|"}
_FORM = "application/x-www-form-urlencoded"


class Arguments:
    def __init__(self, document: Schema, method: str, path: str, auth: Schema) -> None:
        self._document = document
        self._converter = Converter(document)
        self._properties: Schema = {}
        self._required: list[str] = []
        self._in_path: dict[str, str] = {}
        self._taken = {("header", name.lower()) for name in (*_NOT_PARAMETERS, *auth.get("header_env", ()))}
        self._taken |= {("query", name.lower()) for name in auth.get("query_env", ())}
        self._path, _, query = path.partition("#")[0].partition("?")
        self._http: Schema = {"method": method, "path": "", "query": dict(parse_qsl(query)), "headers": {}}
        self._idempotent = False

    def add_body(self, body: Schema | None) -> None:
        """Comes first, so that a body's properties keep their names. A plain object's become the tool's own."""
        content = (body or {}).get("content") or {}
        kinds = {kind.partition(";")[0].strip().lower(): media or {} for kind, media in content.items()}
        usable = [kind for kind in kinds if kind.endswith(("/json", "+json")) or kind in (_FORM, "*/*")]
        if body is None or not usable:
            if body and content and (body.get("required") or self._http["method"] != "GET"):
                raise Unsupported(f"its body is {', '.join(content)[:100]}, and only JSON and forms can be sent")
            self._http |= {} if self._http["method"] in ("GET", "DELETE") else {"body": "none"}
            return
        kind = "application/json" if "application/json" in kinds else usable[0]
        self._http["body"] = "form" if kind == _FORM else "json"
        if kind not in ("application/json", _FORM) and "*" not in kind:
            self._http["headers"]["Content-Type"] = kind
        schema = kinds[kind].get("schema") or {}
        if (flat := self._converter.merged(schema)) and flat.get("additionalProperties", False) is False:
            self._properties |= flat["properties"]
            self._required += [name for name in flat["required"] if name in flat["properties"]]
        else:
            self._http["body_from"] = self._add("body", "request", schema, body)

    def add_parameter(self, parameter: Schema) -> None:
        name, place = str(parameter["name"]), parameter["in"]
        if (place, name.lower()) in self._taken or (place == "path" and f"{{{name}}}" not in self._path):
            return
        schema = parameter.get("schema", {"type": "string"})
        if place == "header" and re.fullmatch(r"(x-)?idempotency[-_]?key", name, re.IGNORECASE):
            self._idempotent, self._http["idempotency_header"] = True, name
        elif place == "header":
            self._http["headers"][name] = f"{{{self._add(name, place, schema, parameter)}}}"
        elif place == "path" and parameter.get("style", "simple") == "simple":
            self._in_path[name] = self._add(name, place, schema, parameter | {"required": True})
        elif place == "query":
            self._http["query"].update(self._query(name, schema, parameter))
        elif parameter.get("required") or place == "path":
            raise Unsupported(f"its {place} parameter `{name}` is of a kind that cannot be sent")

    def definition(self) -> Schema:
        """The tool's `parameters`, `idempotent` and `http`."""
        self._http["path"] = re.sub(r"\{([^{}]+)\}|[^{}]+", self._path_part, self._path)
        schema = {"type": "object", "properties": self._properties, "required": self._required}
        return {
            "parameters": self._converter.finish(schema | {"additionalProperties": False}),
            **({"idempotent": True} if self._idempotent else {}),
            "http": {key: value for key, value in self._http.items() if value},
        }

    def _path_part(self, found: re.Match[str]) -> str:
        if not (name := found[1]):
            return quote(found[0], safe="/%:@!$&'()*+,;=")
        if name not in self._in_path:
            self.add_parameter({"name": name, "in": "path"})
        return f"{{{self._in_path[name]}}}"

    def _query(self, name: str, schema: Any, parameter: Schema) -> Iterator[tuple[str, str]]:
        style = parameter.get("style", "form")
        exploded = parameter.get("explode", style == "form")
        kind = resolved(self._document, schema).get("type") if isinstance(schema, dict) else None
        flat = self._converter.merged(schema)
        if style == "deepObject" or not (flat or kind == "object"):
            joined = "" if exploded or style not in _SEPARATORS else f"|{_SEPARATORS[style]}"
            yield name, f"{{{self._add(name, 'query', schema, parameter)}{joined}}}"
        elif flat and exploded:
            for key, part in flat["properties"].items():
                required = parameter.get("required") and key in flat["required"]
                yield key, f"{{{self._add(key, 'query', part, {'required': required})}}}"
        elif parameter.get("required"):
            raise Unsupported(f"its query parameter `{name}` is an object of a kind that cannot be sent")

    def _add(self, name: str, place: str, schema: Any, owner: Schema) -> str:
        """The argument's name, which is the parameter's unless that is taken or a provider would refuse it."""
        argument = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_")[:48] or place
        while argument in self._properties:
            argument = f"{place}_{argument}"
        described = {"description": owner["description"]} if owner.get("description") else {}
        self._properties[argument] = {**schema, **described} if isinstance(schema, dict) else described
        if place != "request":
            self._properties[argument]["readOnly"] = False  # a parameter often refers to the schema of a record's id
        self._required += [argument] if owner.get("required") else []
        return argument
