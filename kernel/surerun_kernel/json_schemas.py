"""Checking values against the JSON Schemas that tenants write."""

from itertools import islice
from typing import Any

import jsonschema_rs


def compile_schema(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Schemas come from tenants, so no `$ref` is fetched, and a pattern's backtracking is bounded."""
    patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
    return jsonschema_rs.validator_for(schema, offline=True, pattern_options=patterns)


def misfit(validator: jsonschema_rs.Validator, value: Any) -> str:
    """The first few ways in which the value does not fit, or nothing."""
    try:
        if validator.is_valid(value):
            return ""
        errors = list(islice(validator.iter_errors(value), 5))
    except ValueError as error:
        return str(error)[:300]
    places = (".".join(map(str, error.instance_path)) for error in errors)
    return "; ".join(
        (f"{place}: " if place else "") + _shortened(error.message) for place, error in zip(places, errors, strict=True)
    )


def _shortened(message: str) -> str:
    """A message starts with the value, and ends with what is wrong with it."""
    return message if len(message) <= 300 else f"{message[:100]} ... {message[-200:]}"
