"""An OpenAPI document, and the `$ref`s within it."""

import re
from typing import Any
from urllib.parse import unquote

import yaml

from surerun import Invalid, jsonform
from surerun.sources import Source
from surerun_cli.importing import yaml_core

_MARK = r"""["']?(openapi|swagger)["']?\s*:"""


class Unsupported(Exception):
    """Why one operation cannot be a tool."""


def read(source: Source) -> dict[str, Any] | None:
    """The OpenAPI document in the source, or None if it is something else."""
    if not re.search(_MARK, source.text):
        return None
    try:
        document = parse(source)
    except Invalid:
        if re.search(rf"^{_MARK}|\A\s*\{{\s*{_MARK}", source.text, re.MULTILINE):
            raise
        return None
    if not isinstance(document, dict) or not document.keys() & {"openapi", "swagger"}:
        return None
    if "swagger" in document:
        raise Invalid(f"{source.filename} is Swagger 2. Convert it to OpenAPI 3 first, as with `npx swagger2openapi`.")
    if not re.match(r"3\.\d", version := str(document["openapi"])):
        raise Invalid(f"{source.filename} is OpenAPI {version[:20]}, and only 3.x can be imported.")
    return document


def parse(source: Source) -> Any:
    try:
        if re.match(r'\s*\{\s*"', source.text):
            return jsonform.loads(source.text)
        return yaml_core.load(source.text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Invalid(f"{source.filename}:{line}: not valid as one YAML document: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Invalid(f"{source.filename}: {str(error).splitlines()[0]}.") from None


def target(document: dict[str, Any], reference: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        raise Unsupported(f"`{str(reference)[:100]}` is outside the file, and is not fetched. Bundle the file first")
    value: Any = document
    for token in unquote(reference[2:]).split("/"):
        key = token.replace("~1", "/").replace("~0", "~")
        try:
            value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            raise Unsupported(f"`{reference[:100]}` leads nowhere") from None
    return value


def resolved(document: dict[str, Any], value: Any) -> dict[str, Any]:
    """The object itself, or what its `$ref` leads to with the keys beside that on top."""
    for _ in range(32):
        if not isinstance(value, dict):
            raise Unsupported(f"a mapping was expected in place of {type(value).__name__}")
        if "$ref" not in value:
            return value
        found = target(document, value["$ref"])
        value = {**found, **{k: v for k, v in value.items() if k != "$ref"}} if isinstance(found, dict) else {}
    raise Unsupported("its `$ref`s go round in a circle")
