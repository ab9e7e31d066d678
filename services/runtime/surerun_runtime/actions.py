"""What the loop can ask for, apart from a fact to record."""

from typing import NamedTuple

from surerun_runtime.state import Call


class Recall(NamedTuple):
    step: int = 0


class AskModel(NamedTuple):
    step: int
    attempt: int
    offer_tools: bool


class CallTool(NamedTuple):
    step: int
    attempt: int
    call: Call
    approval_reason: str = ""
    closing: bool = False


Action = Recall | AskModel | CallTool


class Work(NamedTuple):
    """The actions that should be under way now, and when to decide again if none of them ends (0 for never)."""

    actions: list[Action]
    wake_at: int = 0
