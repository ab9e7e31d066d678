import socket
from contextlib import asynccontextmanager
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import aiohttp
import pytest
from pydantic import BaseModel, Field

import surerun
from surerun.function_server import serving
from surerun.functions import tools_in


class Line(BaseModel):
    sku: str


@surerun.tool(approval="required", timeout="5s")
def refund(
    order: str,
    amount: Annotated[Decimal, Field(gt=0)],
    call: surerun.ToolCall,
    schema: Literal["a", "b"] = "a",
    lines: list[Line] | None = None,
):
    """Refund an order.

    Args:
        order: The order's number.
    """
    return {"amount": amount * 2, "key": call.idempotency_key, "who": call.headers["x-who"], "on": date(2027, 1, 2)}


@surerun.tool
async def fail(how: str):
    if how == "validating":
        Line.model_validate({})
    raise {
        "refusing": surerun.ToolError("Too late."),
        "waiting": surerun.ToolError("Locked.", retryable=True),
        "exiting": SystemExit(),
        "redirecting": aiohttp.web.HTTPNotFound(),
    }.get(how, KeyError("the password"))


@asynccontextmanager
async def served(secret="s3cret"):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": f"Bearer {secret}"}
        async with (
            serving(tools_in(globals()), "s3cret", listener),
            aiohttp.ClientSession(url, headers=headers) as http,
        ):
            yield http


def test_a_definition_comes_from_hints_docstring_and_options():
    definition = tools_in({"refund": refund, "alias": refund})[0].definition("http://127.0.0.1:9", "SECRET")
    schema = definition.pop("parameters")
    assert definition == {
        "kind": "Tool",
        "name": "refund",
        "description": "Refund an order.",
        "approval": "required",
        "http": {"url": "http://127.0.0.1:9/refund", "auth": {"bearer_env": "SECRET"}, "timeout": "5s"},
    }
    assert (list(schema["properties"]), schema["required"]) == (
        ["order", "amount", "schema", "lines"],
        ["order", "amount"],
    )
    assert schema["properties"]["order"] == {"type": "string", "description": "The order's number."}


def test_a_function_that_makes_no_schema_is_refused():
    def spread(*items): ...
    def opaque(connection: socket.socket): ...
    def unknown(order: "Order"): ...  # noqa: F821

    for function in (spread, opaque, unknown):
        with pytest.raises(surerun.Invalid, match=function.__name__):
            tools_in({"f": surerun.tool(function)})[0].definition("http://127.0.0.1:9", "SECRET")


async def test_a_function_gets_typed_arguments_and_its_call():
    async with served() as http:
        headers = {"Idempotency-Key": "run-1", "X-Who": "ana"}
        response = await http.post("/refund", json={"order": "o", "amount": 0.1}, headers=headers)
        assert await response.text() == '{"amount":"0.2","key":"run-1","who":"ana","on":"2027-01-02"}'
        assert (await http.post("/refund", json={"order": "o", "amount": 1, "call": {}})).status == 422


@pytest.mark.parametrize(
    ("how", "status"),
    [
        ("refusing", 422),
        ("waiting", 429),
        ("crashing", 500),
        ("validating", 500),
        ("exiting", 500),
        ("redirecting", 500),
    ],
)
async def test_only_a_tool_error_says_that_nothing_happened(how, status):
    async with served() as http:
        response = await http.post("/fail", json={"how": how})
        assert response.status == status
        assert "the password" not in await response.text()


async def test_a_caller_without_the_secret_is_refused():
    async with served("guess") as http:
        assert (await http.post("/fail", json={"how": "refusing"})).status == 401
