"""The CEL expressions that tenants write. CEL's library is loaded only once one is compiled."""

import json
import operator
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

LONGEST = 2000

# CEL's runtime stops after 10,000 iterations. A macro can also name a value and `+` can double it, so without these
# two limits a short expression could fill the memory. Text in quotes is counted too, which errs on the safe side.
_MOST_MACROS = 3
_MOST_PLUSES = 8
_MACRO = re.compile(r"\b(all|exists|exists_one|map|filter)\b")

_MIXED = {"_+_": operator.add, "_-_": operator.sub, "_*_": operator.mul, "_/_": operator.truediv}
_MIXED_COMPARISON = re.compile(
    r"found no matching overload for '_[<>=!]=?_' applied to '\((double, int|int, double)\)'"
)
_PROBLEM = re.compile(r"<input>:(\d+):(\d+): (.*?)(?: \(in container ''\))?$", re.MULTILINE)
_NUL = re.compile(r"(?<!\\)(\\\\)*\\u0000")
_STATUS = re.compile(r"^[A-Z_]+: ")


class ExpressionError(ValueError):
    pass


def check(text: str, variables: tuple[str, ...], *, boolean: bool = False) -> None:
    """Raises `ExpressionError` for what cannot be parsed, or is of the wrong type whatever the variables hold."""
    kind = _compile(text, variables).return_type().name()
    if boolean and kind not in ("BOOL", "DYN"):
        raise ExpressionError(f"this must be true or false, and is of type {kind.lower()}")


def evaluate(text: str, variables: Mapping[str, Any]) -> Any:
    """Raises `ExpressionError`, whose message may quote the variables' values."""
    program = _compile(text, tuple(variables))
    try:
        result = program.eval(data=variables)
        value = result.plain_value()
    except Exception as error:  # the library raises whatever its C++ status maps to
        raise ExpressionError(_STATUS.sub("", str(error))[:300]) from None
    if result.type().name() == "ERROR":
        raise ExpressionError(_STATUS.sub("", value)[:300])
    return value


def check_data(value: Any) -> None:
    """For whatever is to be a variable. The library cuts text at a NUL, and would judge other text than is sent."""
    if _NUL.search(json.dumps(value)):
        raise ExpressionError("the data holds a NUL character")


@lru_cache(8192)
def _compile(text: str, variables: tuple[str, ...]) -> Any:
    if len(text) > LONGEST:
        raise ExpressionError(f"an expression has at most {LONGEST:,} characters; split it")
    if len(_MACRO.findall(text)) > _MOST_MACROS or text.count("+") > _MOST_PLUSES:
        raise ExpressionError(
            f"an expression has at most {_MOST_PLUSES} plus signs, and {_MOST_MACROS} of the words all, exists,"
            " exists_one, map and filter; split it"
        )
    try:
        return _environment(variables).compile(text)
    except RuntimeError as error:
        if not (problems := _PROBLEM.findall(str(error))):
            raise ExpressionError(f"not valid CEL: {_STATUS.sub('', str(error))}") from None
        if not (problems := [problem for problem in problems if not _MIXED_COMPARISON.match(problem[2])]):
            # The runtime compares an int with a double exactly, and only the checker objects.
            return _environment(variables).compile(text, disable_check=True)
        line, column, problem = problems[0]
        place = f"column {column}" if line == "1" else f"its line {line}, column {column}"
        names = f". The variables here are {', '.join(variables)}" if "undeclared" in problem else ""
        raise ExpressionError(f"not valid CEL at {place}: {problem.replace(chr(39), '`')}{names}") from None


@cache
def _environment(variables: tuple[str, ...]) -> Any:
    """JSON does not tell 100 from 100.0, so unlike in plain CEL, ints and doubles mix."""
    from cel_expr_python import cel

    pairs = [(cel.Type.INT, cel.Type.DOUBLE), (cel.Type.DOUBLE, cel.Type.INT)]
    mixed = [
        cel.FunctionDecl(
            name,
            [cel.Overload(f"mixed{name}{n}", cel.Type.DOUBLE, pair, impl=function) for n, pair in enumerate(pairs)],
        )
        for name, function in _MIXED.items()
    ]
    return cel.NewEnv(
        variables=dict.fromkeys(variables, cel.Type.DYN), extensions=[cel.CelExtension("mixed-numbers", mixed)]
    )
