"""JSON from models and callers, and how it departs from a schema."""

import json
import math
from itertools import islice
from typing import Any

import jsonschema_rs


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def parse(text: str) -> Any:
    """Raises `ValueError`. Uses the standard library, which unlike orjson keeps an integer of any size exact."""
    try:
        value = _decode(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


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
