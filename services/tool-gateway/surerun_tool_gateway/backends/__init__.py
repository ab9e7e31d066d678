"""The ways in which a tool is reached."""

from surerun_tool_gateway.backends.abstract import Backend, Dispatch, failed

__all__ = ["Backend", "Dispatch", "failed"]
