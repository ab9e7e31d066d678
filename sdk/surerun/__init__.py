"""Surerun's Python client.

    with surerun.Client() as client:
        print(client.run("support", "Why was I charged twice?").output)

Names load on first use, so that importing the errors or the contracts in `surerun.v1` does not import gRPC.
"""

import importlib
from typing import TYPE_CHECKING

from surerun.errors import (
    Conflict,
    Denied,
    Invalid,
    NotFound,
    SurerunError,
    Timeout,
    TooLarge,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "AsyncClient",
    "Client",
    "Conflict",
    "Denied",
    "Invalid",
    "NotFound",
    "Record",
    "Run",
    "SurerunError",
    "Timeout",
    "TooLarge",
    "ToolCall",
    "ToolError",
    "Unauthenticated",
    "Unavailable",
    "tool",
]

if TYPE_CHECKING:
    from surerun.blocking import Client
    from surerun.client import AsyncClient
    from surerun.functions import ToolCall, ToolError, tool
    from surerun.records import Record, Run
else:
    _LAZY = {"AsyncClient": "client", "Client": "blocking", "Record": "records", "Run": "records"}
    _LAZY |= dict.fromkeys(("ToolCall", "ToolError", "tool"), "functions")

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'surerun' has no attribute {name!r}")
        return getattr(importlib.import_module(f"surerun.{_LAZY[name]}"), name)

    def __dir__():
        return __all__
