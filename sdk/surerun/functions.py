"""Python functions as tools."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from surerun.errors import Invalid

Function = TypeVar("Function", bound=Callable[..., Any])


class ToolError(Exception):
    """Raise it to tell the model why a call failed, and to promise that the call changed nothing.

    Any other exception leaves the outcome of a write unknown.
    """

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A parameter of this type is filled in by the server, and the model does not see it."""

    idempotency_key: str
    """The same for every attempt of one call."""
    headers: Mapping[str, str]
    """Has those that the tool's `bind` names, whatever their case."""


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    name: str = ...,
    effect: Literal["read", "write"] = ...,
    idempotent: bool = ...,
    approval: Literal["none", "required"] = ...,
    timeout: str | float = ...,
    **keys: Any,
) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, **keys: Any) -> Any:
    """Marks a function, sync or async, for `surerun tools serve`, and leaves it as it is.

    Its type hints are the tool's schema, and its docstring the description. `keys` are those of a Tool definition.
    """

    def mark(function: Function) -> Function:
        if not callable(function):
            raise TypeError('Give `tool` its options by name, as in @surerun.tool(name="refund").')
        function.__dict__["surerun_tool"] = keys
        return function

    return mark if function is None else mark(function)


def tools_in(namespace: Mapping[str, Any]) -> list["FunctionTool"]:
    functions = [value for value in namespace.values() if inspect.isroutine(value) and hasattr(value, "surerun_tool")]
    return [FunctionTool(function) for function in dict.fromkeys(functions)]


class FunctionTool:
    def __init__(self, function: Any) -> None:
        self._function = function
        self._keys = dict(function.surerun_tool)
        self._docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        self._parameters = list(inspect.signature(function).parameters.values())
        self.name: str = self._keys.get("name", function.__name__)

    def definition(self, url: str, secret_variable: str) -> dict[str, Any]:
        keys = dict(self._keys)
        timeout = {"timeout": keys.pop("timeout")} if "timeout" in keys else {}
        if keys.keys() & {"http", "mcp", "kind"}:
            raise Invalid(f"`{self.name}` is reached where it is served, so it takes no `http`, `mcp` or `kind`.")
        try:
            schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0].partition(". ")[0]
            raise Invalid(f"The type hints of `{self.name}` make no JSON Schema: {cause}.") from None
        texts = (self._docstring.short_description, self._docstring.long_description)
        return {
            "kind": "Tool",
            "name": self.name,
            "description": ("\n\n" if self._docstring.blank_after_short_description else "\n").join(
                filter(None, texts)
            ),
            "parameters": {key: value for key, value in schema.items() if key != "title"},
            "http": {"url": f"{url}/{self.name}", "auth": {"bearer_env": secret_variable}, **timeout},
            **keys,
        }

    def arguments(self, body: bytes, call: ToolCall) -> dict[str, Any]:
        """Raises pydantic's `ValidationError`."""
        given = self._model.model_validate_json(body)
        values = {str(field.alias): getattr(given, name) for name, field in self._model.model_fields.items()}
        return {parameter.name: values.get(parameter.name, call) for parameter in self._parameters}

    async def run(self, arguments: dict[str, Any]) -> str:
        """Text is the result as it is, and any other value its JSON. A sync function runs in a thread."""
        if inspect.iscoroutinefunction(self._function):
            result = self._function(**arguments)
        else:
            result = await asyncio.to_thread(self._function, **arguments)
        if inspect.isawaitable(result):
            result = await result
        return result if isinstance(result, str) else to_json(result, fallback=str, bytes_mode="base64").decode()

    @cached_property
    def _model(self) -> type[BaseModel]:
        """Fields go by aliases, since a parameter may have a name that pydantic keeps for itself."""
        if inspect.isgeneratorfunction(self._function) or inspect.isasyncgenfunction(self._function):
            raise Invalid(f"`{self.name}` yields, and a tool returns one result.")
        hints = get_type_hints(self._function, include_extras=True)
        described = {entry.arg_name: entry.description for entry in self._docstring.params if entry.description}
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise Invalid(f"`{self.name}` must take `{parameter.name}` as one argument, by name.")
            if (hint := hints.get(parameter.name, Any)) not in (ToolCall, ToolCall | None):
                about: Any = {"description": described[parameter.name]} if parameter.name in described else {}
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"field_{index}"] = Annotated[hint, Field(alias=parameter.name, **about)], default
        return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
